"""SmolLM2-135M-Instruct decodes on the server as in PyTorch, and loads from llama.cpp's GGUF."""

import itertools
import json
import pathlib
import subprocess

import gguf
import numpy as np
import pytest
import tenside as ts

pytestmark = pytest.mark.verify

QUESTION = "Explain in a few paragraphs why the sky is blue."


@pytest.fixture(scope="module")
def example():
    from examples import generate_text

    return generate_text


@pytest.fixture(scope="module")
def prompt(example):
    return example.load_tokenizer().encode(example.prompt_for(QUESTION)).ids


@pytest.fixture(scope="module")
def pytorch_tokens(example, prompt):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=200, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def test_f32_gives_pytorchs_tokens_from_a_cache_in_the_session(s, example, prompt, pytorch_tokens):
    decoder = example.Decoder(s, example.load_weights(s))
    tokens = list(itertools.islice(decoder.continue_from(prompt), 32))
    assert tokens == pytorch_tokens[:32]
    assert s["cache/0/keys"].numpy().any(axis=1).sum() == len(prompt) + 31


def test_q8_0_mostly_makes_f32s_choice(s, example, prompt, pytorch_tokens):
    full, narrow = (
        example.Decoder(s, example.load_weights(s, dtype)).feed(prompt + pytorch_tokens)
        for dtype in ("f32", "q8_0")
    )
    agreement = np.mean(np.equal(full, narrow))
    print(f"q8_0 agrees with f32 on {agreement:.1%} of {len(full)} positions")
    assert s["smollm/model.embed_tokens.weight"].dtype == "q8_0"
    assert agreement >= 0.9


def test_the_script_prints_the_answer(run_example, example, pytorch_tokens, server, device):
    flags = ["--tokens=8", "--server", server.address, "--device", device]
    output = run_example("generate_text.py", QUESTION, *flags)
    assert output.strip() == example.load_tokenizer().decode(pytorch_tokens[:8]).strip()


def write_gguf(model, path):
    """What llama-quantize needs of the model: its weights in f16, and its sizes."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config = json.loads(pathlib.Path(hf_hub_download(model, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(model, "model.safetensors")).items():
        weight = weight.half() if weight.ndim > 1 else weight.float()
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_llama_cpps_q4_k_m_loads_and_decodes_as_the_gguf_package_does(start, example, tmp_path):
    write_gguf(example.MODEL, tmp_path / "f16.gguf")
    command = ["llama-quantize", tmp_path / "f16.gguf", tmp_path / "q4.gguf", "Q4_K_M"]
    subprocess.run(command, check=True, capture_output=True)
    tensors = gguf.GGUFReader(tmp_path / "q4.gguf").tensors
    address = start(f"--volume=models={tmp_path},mmap").server.address
    with ts.connect(address) as client, client.session() as session:
        loaded = session.load("models", "q4.gguf")
        assert sorted(loaded) == sorted(tensor.name for tensor in tensors)
        for tensor in tensors:
            assert loaded[tensor.name].dtype == tensor.tensor_type.name.lower()
            wanted = gguf.dequantize(tensor.data, tensor.tensor_type)
            np.testing.assert_array_equal(
                loaded[tensor.name].astype("f32").numpy(), wanted, strict=True
            )
    assert {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in tensors}
