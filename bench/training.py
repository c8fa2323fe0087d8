"""Training jobs whose checkpoints the benchmarks store: random numbers say nothing about compression.

Each job yields its live state once per checkpoint, so use one before asking for the next.
"""

import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench import corpus
from bench.gpt import Gpt

State = dict[str, Tensor]

STEPS_APART = 100
CONTEXT = 64


def dense() -> Iterator[State]:
    """A GPT trained from scratch: fp32 weights and AdamW moments at steps 1,000, 1,100 and 1,200."""
    torch.manual_seed(0)
    model = _small_gpt()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    loss = _byte_loss(model, corpus.source_code())
    for steps in (1000, STEPS_APART, STEPS_APART):
        _train(loss, optimizer, steps)
        yield whole_state(model, optimizer)


def bf16(pretrained: State) -> Iterator[State]:
    """A `dense` checkpoint fine-tuned on other text: the bf16 copy of its fp32 master weights, 21 times."""
    torch.manual_seed(1)
    model = _small_gpt()
    model.load_state_dict({name: pretrained[f"model.{name}"] for name in model.state_dict()})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    loss = _byte_loss(model, corpus.prose())
    for _ in range(21):
        _train(loss, optimizer, STEPS_APART)
        yield {f"model.{name}": weight.bfloat16() for name, weight in model.state_dict().items()}


def lora() -> Iterator[State]:
    """LoRA on the pretrained GPT-2: the whole model and the optimizer at steps 100, 200 and 300."""
    # Slow to import, and not needed once the states are cached.
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(2)
    name = "openai-community/gpt2"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(corpus.prose(), verbose=False)["input_ids"])
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapters).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-4)

    def loss() -> Tensor:
        batch = _sample(tokens, count=1, length=17)
        return functional.cross_entropy(model(batch[:, :-1]).logits[0], batch[0, 1:])

    for _ in range(3):
        _train(loss, optimizer, STEPS_APART)
        yield whole_state(model, optimizer)


def sparse_embedding() -> Iterator[State]:
    """Word vectors by negative sampling, without end. A step changes only the rows of the words it saw."""
    torch.manual_seed(3)
    rows: dict[str, int] = {}
    words = torch.tensor([rows.setdefault(w, len(rows)) for w in re.findall(r"\w+", corpus.source_code())])
    table = nn.Embedding(len(rows), 512, sparse=True)
    nn.init.normal_(table.weight, std=0.02)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.5)

    def loss() -> Tensor:
        passage, elsewhere = table(_sample(words, count=2, length=32))
        near = (passage[:-1] * passage[1:]).sum(-1)
        far = (passage * elsewhere).sum(-1)
        return functional.softplus(-near).mean() + functional.softplus(far).mean()

    while True:
        _train(loss, optimizer, 1)
        yield {"table": table.weight.detach()}


def _small_gpt() -> Gpt:
    return Gpt(vocabulary=256, context=CONTEXT, width=384, layers=4)


def _sample(tokens: Tensor, *, count: int, length: int) -> Tensor:
    return tokens[torch.randint(len(tokens) - length, (count, 1)) + torch.arange(length)]


def _byte_loss(model: Gpt, text: str) -> Callable[[], Tensor]:
    tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long()
    # Mixed precision halves the time where the processor has bf16, and multiplies it elsewhere.
    mixed = torch.cpu._is_avx512_bf16_supported()

    def loss() -> Tensor:
        batch = _sample(tokens, count=4, length=CONTEXT + 1)
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            return functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    return loss


def _train(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer, steps: int) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        torch.autograd.backward(loss())
        optimizer.step()


def whole_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> State:
    # named_parameters lists a tied weight once.
    state = {f"model.{name}": weight.detach() for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters():
        state |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state.get(weight, {}).items()}
    return state
