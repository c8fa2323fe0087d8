"""`ckpt export` of a PEFT model, against what PEFT itself saves and loads."""

import json
import warnings

import ckptd
import pytest
import torch
from exchanges import assert_same_tensors, logits
from programs import ckpt, ckpt_json
from safetensors.torch import load_file
from trees import assert_same, store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": ("Lora", ATTENTION | {"lora_alpha": 3, "modules_to_save": ["norm"], "task_type": "CAUSAL_LM"}),
    "dora": ("Lora", ATTENTION | {"use_dora": True, "bias": "lora_only"}),
    "biases": ("Lora", ATTENTION | {"bias": "all"}),
    "embeddings": ("Lora", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    "lora and tokens": ("Lora", ATTENTION | {"trainable_token_indices": [1, 3]}),
    "tokens": ("TrainableTokens", {"token_indices": [1, 3]}),
    "ia3": ("IA3", {"target_modules": ["v_proj", "down_proj"], "feedforward_modules": ["down_proj"]}),
    "loha": ("LoHa", ATTENTION),
    "lokr": ("LoKr", ATTENTION),
    "oft": ("OFT", ATTENTION | {"oft_block_size": 4}),
    "hra": ("HRA", ATTENTION),
    "fourierft": ("FourierFT", ATTENTION | {"n_frequency": 10}),
    "boft": ("BOFT", ATTENTION),
    "norms": ("LNTuning", {"target_modules": ["input_layernorm"]}),
    "prompt": ("PromptTuning", PROMPT),
    "prefix": ("PrefixTuning", PROMPT),
}


def base_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=20, attention_bias=True, tie_word_embeddings=True)
    return LlamaForCausalLM(config)


def config_of(kind, **options):
    import peft

    method, own = ADAPTERS[kind]
    return getattr(peft, f"{method}Config")(**own | options)


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 10 * parameter.requires_grad
    return model.eval()


def tuned(kind, name="default", **options):
    import peft

    return trained(peft.get_peft_model(base_model(), config_of(kind, **options), adapter_name=name))


def loaded(folder):
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(base_model(), folder)


def assert_same_folder(ours, theirs):
    def config(folder):
        fields = json.loads((folder / "adapter_config.json").read_text())
        return {key: sorted(each) if isinstance(each, list) else each or None for key, each in fields.items()}

    assert_same_tensors(*(load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)))
    assert config(ours) == config(theirs)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_plain_loops_adapter_is_exported_as_peft_saves_it(run, out, tmp_path, kind):
    model = tuned(kind)
    store(run, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    report = ckpt_json("export", run, out)
    assert (report["format"], report["notes"]) == ("peft", [])
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(out, tmp_path / "theirs")
    assert torch.equal(logits(loaded(out)), logits(model))


def test_the_trainable_part_alone_is_exported_and_restored(run, out, tmp_path):
    model, other = tuned("lora"), tuned("lora")
    trained(model)
    store(run, {"part": ckptd.Trainable(model), "whole": model})
    ckpt("export", run, out, "--keys", "part")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(out, tmp_path / "theirs")
    ckptd.load(run, {"part": ckptd.Trainable(other)}, keys=["part"])
    assert_same(other.state_dict(), model.state_dict())
    assert ckptd.load(run).state["whole"]._metadata == model.state_dict()._metadata


def test_one_of_several_adapters_is_chosen_by_name(run, out, tmp_path):
    model = tuned("lora", "lora_first")
    model.add_adapter("mlp", config_of("dora", r=2))
    store(run, {"model": trained(model)})
    assert "--adapter: lora_first, mlp" in ckpt("export", run, out, status=1).stderr
    model.save_pretrained(tmp_path / "theirs")
    for name in model.peft_config:
        ckptd.export_checkpoint(run, out, adapter=name, overwrite=True)
        assert_same_folder(out, tmp_path / "theirs" / name)


def test_an_adapter_that_was_injected_is_exported_for_a_peft_model(run, out):
    model = base_model()
    model.add_adapter(config_of("lora"), "style")
    store(run, {"model": trained(model)})
    ckpt("export", run, out)
    assert torch.equal(logits(loaded(out)), logits(model))


def test_bare_tensors_need_the_config_and_may_be_averaged_and_cast(run, out):
    import peft

    model = tuned("lora")
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_B"
    total = 0
    with ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            tensors = {f"net.{key}": each for key, each in trained(model).state_dict().items()}
            checkpointer.save(step, {"model": tensors | {"scale": torch.ones(1)}}, persist=True).wait()
            total += tensors[f"net.{name}.default.weight"].double()
    assert (
        "adapter_config.json with --config" in ckpt("export", run, out, "--format", "peft", status=1).stderr
    )
    ckptd.export_checkpoint(run, out, config=model.peft_config["default"], average=2, dtype="float16")
    saved = load_file(out / "adapter_model.safetensors")
    assert_same(saved[f"{name}.weight"], (total / 2).half())
    assert saved.keys() == peft.get_peft_model_state_dict(model).keys()
    assert loaded(out).peft_config["default"].lora_alpha == 3


def test_a_merged_model_is_an_ordinary_one(run, out):
    model = tuned("lora")
    configs = model.peft_config
    merged = model.merge_and_unload()
    merged.peft_config = configs  # as older releases of PEFT leave it
    store(run, {"model": merged})
    assert ckpt_json("export", run, out)["files"] == ["model.safetensors"]


def test_an_adapter_that_peft_computes_is_refused(run, out):
    store(run, {"model": tuned("prefix", prefix_projection=True)})
    assert "call its `save_pretrained`" in ckpt("export", run, out, status=1).stderr
    assert not out.parent.exists()
    assert ckpt_json("export", run, out, "--format", "huggingface")["files"] == ["model.safetensors"]
