"""The CPU's benchmark: real layer shapes with cold caches, beside every peer that is installed.

`workloads.py` has the cases, and `tasks.py` restates them for other libraries. A peer is a module of this package with:

    NAME                           as the table shows it
    is_installed() -> bool
    routes(task) -> Routes         its ways to do the task; none if it has no such kernel
    waker(route) -> Thunk | None    a tiny job that wakes its threads, if those are not PyTorch's

Making a route does, untimed, what a server does when it loads a model: converting weights and caches, building graphs.
"""
