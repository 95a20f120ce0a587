"""The GPUs that tests and offline compilation pose as."""

from topkern._core.device import Device

TARGETS = {
    device.arch: device
    for device in (
        Device("sm80", "A100", 108, 166_912),
        Device("sm86", "A10", 72, 101_376),
        Device("sm89", "L40S", 142, 101_376),
        Device("sm90", "H100", 132, 232_448),
        Device("sm100", "B200", 148, 232_448),
        Device("sm120", "RTX 5090", 170, 101_376),
        Device("gfx942", "MI300X", 304, 65_536),
    )
}
