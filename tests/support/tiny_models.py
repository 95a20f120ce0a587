"""Tiny random models, a way to step them under any transformers, and Quest written plainly to compare with."""

import copy
import functools
import math

import tokenizers
import torch
import transformers

import topkern
from support.backends import DEVICE
from topkern._cli.answer import cache_argument
from topkern.transformers._selection import ByTokens

BUDGET = 64
SIZES = {
    **{"vocab_size": 260, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024},
    **{"initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
}
_MLA = {
    **{"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16},
    **{"qk_nope_head_dim": 24, "v_head_dim": 8, "moe_intermediate_size": 32, "n_routed_experts": 8, "n_group": 2},
    **{"topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
}
# With few heads, many scores are exactly zero, and transformers breaks such ties as it pleases.
_DSA = {**_MLA, "index_n_heads": 32, "index_head_dim": 32, "index_topk": 12}
LATENT = {
    "deepseek_v2": {**_MLA, "q_lora_rank": None},
    "deepseek_v3": _MLA,
    "glm4_moe_lite": _MLA,
    "deepseek_v32": _DSA,
    "glm_moe_dsa": {**_DSA, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
}
QWEN_MOE = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32}


def build(kind="llama", implementation="sdpa", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **LATENT.get(kind, {}), **changes})
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_config(config, **options).to(DEVICE).eval()


def tokens(batch, length, seed=0):
    return torch.randint(3, 256, (batch, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def new_cache(model, kind="dynamic", length=200):
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=length)
    return transformers.DynamicCache(config=model.config)


def forward(model, cache, ids, mask=None, **options):
    """The last token's logits. `mask` covers the cached tokens too."""
    if mask is not None and mask.dim() == 2:
        options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return model(ids, attention_mask=mask, **cache_argument(model, cache), **options).logits[:, -1]


def feed(model, cache, ids, sizes, mask=None):
    """Continue the cache through `ids` in steps of these sizes. [b, steps, vocabulary]."""
    logits, start = [], int(cache.get_seq_length())
    for size in sizes:
        end = start + size
        logits.append(forward(model, cache, ids[:, start:end], None if mask is None else mask[:, :end]))
        start = end
    return torch.stack(logits, 1)


def generated(model, ids, count=4, **options):
    """The logits of greedy generation, [rows, count, vocabulary]."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, **options}
    return torch.stack(model.generate(ids, max_new_tokens=count, **options).logits, 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-4)


def with_plain_quest(model, selection="tokens"):
    """A copy of an unpatched model that decodes sparsely by masking, over transformers' own caches."""
    name, choose = f"plain_{selection}", {"tokens": _chosen_tokens, "pages": _chosen_pages}[selection]
    transformers.AttentionInterface.register(name, functools.partial(_plain_quest, choose))
    transformers.AttentionMaskInterface.register(name, transformers.masking_utils.sdpa_mask)
    model = copy.deepcopy(model)
    model.config._attn_implementation = name
    return model


def _plain_quest(choose, module, q, k, v, mask, **options):
    t, n, group, window = q.shape[2], k.shape[2], q.shape[1] // k.shape[1], options.get("sliding_window") or math.inf
    mask = torch.ones(len(q), 1, t, n, dtype=torch.bool, device=q.device).tril(n - t) if mask is None else mask
    if t == 1 and n < window and not getattr(module, "store_full_length_kv", False):
        live, mask = mask.expand(len(q), 1, 1, n), mask.new_zeros(*q.shape[:3], n)
        for b in range(len(q)):
            columns = live[b, 0, 0].nonzero()[:, 0]
            for h in range(k.shape[1]):
                heads = slice(h * group, (h + 1) * group)
                mask[b, heads, 0, columns[choose(q[b, heads, 0], k[b, h, columns])]] = True
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    logits = (q @ k.mT * options["scaling"]).masked_fill(~mask, -1e30)
    sinks = options.get("s_aux", torch.tensor(-math.inf, device=q.device)).view(-1, 1, 1)
    weights = torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], 3).softmax(3)[..., :n] * mask
    return (weights @ v).transpose(1, 2), None


def _chosen_tokens(q, keys):
    """By the kernels, which may round a score, but from a new cache of this head's live keys alone."""
    size = ByTokens().page_size(keys.shape[1])
    cache = torch.nn.functional.pad(keys, (0, 0, 0, -len(keys) % size)).view(-1, size, 1, keys.shape[1])
    paging = torch.arange(len(cache), device=q.device)[None], torch.tensor([len(keys)], device=q.device)
    topkern.sketch_update(cache, sketch := topkern.new_sketch(cache), *paging)
    slots = topkern.sketch_topk(q[None], sketch, *paging, page_size=size, topk=BUDGET)
    return slots[slots >= 0]


def _chosen_pages(q, keys):
    pages = torch.arange(len(keys), device=q.device).split(16)
    scores = [_score(q, keys[page]) for page in pages[1:-2]]
    best = sorted(range(len(scores)), key=lambda i: -scores[i])[: BUDGET // 16 - 3]
    return torch.cat([pages[0], *pages[-2:], *(pages[i + 1] for i in best)])


def _score(q, keys):
    low, high = keys.double().aminmax(dim=0)
    return (q.double() @ (high + low) / 2 + 0.5 * q.double().abs() @ (high - low) / 2).max().item()


def save_with_tokenizer(folder, kind="llama", chat=True, **changes):
    """A model folder whose tokenizer has one token a byte, and two control tokens."""
    alphabet = ["<pad>", "<turn>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.Fuse()  # so that every token prints, and unlike the others
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<turn>", eos_token="<end>")
    tokenizer.chat_template = "<turn>{{ messages[0].content }}<end><turn>" if chat else None
    tokenizer.save_pretrained(folder)
    build(kind, **changes).save_pretrained(folder)
    return folder
