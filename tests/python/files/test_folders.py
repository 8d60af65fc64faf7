"""Which of a folder's safetensors files make up its model."""

import json

import pytest
from files.samples import assert_same_arrays, sample, write_gguf
from safetensors.numpy import save_file

MISSING = ("FILE_NOT_FOUND", "NOT_FOUND")
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
NEW = {"a": sample(3), "b": sample(4, seed=1)}
OLD = {"a": sample(3, seed=2), "b": sample(4, seed=3)}


def write_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write(folder, tensors, *names):
    """One whole file, or a shard for each tensor and then perhaps their index."""
    if len(names) == 1:
        save_file(tensors, folder / names[0])
        return
    weight_map = dict(zip(tensors, names, strict=False))
    for tensor, shard in weight_map.items():
        save_file({tensor: tensors[tensor]}, folder / shard)
    for index in names[len(tensors) :]:
        write_index(folder / index, weight_map)


def shards(before, after=""):
    return [f"{before}-0000{nth}-of-00002{after}.safetensors" for nth in (1, 2)]


WHOLE = ["model.safetensors"]
# The files that are read, then the checkpoints beside them that are not.
CHOICES = {
    "whole over shards": (WHOLE, SHARDS),
    "whole over index": (WHOLE, [*SHARDS, INDEX]),
    "whole over variant": (WHOLE, ["model.fp16.safetensors"]),
    "whole over others": (WHOLE, ["consolidated.safetensors"], ["adapter_model.safetensors"]),
    "whole over another index": (WHOLE, [*shards("w"), "w.safetensors.index.json"]),
    "index over older shards": (
        [*SHARDS, INDEX],
        [f"model-0000{nth}-of-00003.safetensors" for nth in (1, 2)],
    ),
    "index over variant": (
        [*SHARDS, INDEX],
        [*shards("model.fp16"), "model.safetensors.index.fp16.json"],
    ),
    "shards over variants": (SHARDS, shards("model", ".fp16"), ["model.bf16.safetensors"]),
    "shards over others": (SHARDS, ["consolidated.safetensors"]),
    "only variant": (["model.fp16.safetensors"], ["optimizer.safetensors"]),
    "only variant's index": (
        ["1.safetensors", "2.safetensors", "model.safetensors.index.fp16.json"],
        ["other.safetensors"],
    ),
    "diffusers": (
        ["diffusion_pytorch_model.safetensors"],
        ["diffusion_pytorch_model.fp16.safetensors"],
        ["diffusion_pytorch_model.non_ema.safetensors"],
    ),
    "diffusers' index": (
        [*shards("diffusion_pytorch_model"), "diffusion_pytorch_model.safetensors.index.json"],
        ["other.safetensors"],
    ),
    "whole over any tag": (WHOLE, ["model.pruned.safetensors"]),
    "a part with a tag": (["encoder.safetensors", "encoder.head.safetensors"],),
    "a standard name with a tag": (["model.vision.safetensors", "text.safetensors"],),
    "numbered parts": (["model.layers.0.safetensors", "model.layers.1.safetensors"],),
    "adapter and its base": (["consolidated.safetensors", "adapter_model.safetensors"],),
    "lone file": (["v1.5-pruned.safetensors"],),
    "lone file and its variant": (["vae.safetensors"], ["vae.fp16.safetensors"]),
    "files of other names": (["layers.0.safetensors", "layers.1.safetensors"],),
    "index of another name": (
        ["1.safetensors", "2.safetensors", "weights.safetensors.index.json"],
        ["other.safetensors"],
    ),
    "index of any name": (
        ["1.safetensors", "2.safetensors", "weights.index.json"],
        ["other.safetensors"],
    ),
    "shards from zero": ([f"model-0000{nth}-of-00001.safetensors" for nth in (0, 1)],),
    "shards from zero, counted": ([f"model-0000{nth}-of-00002.safetensors" for nth in (0, 1)],),
}


@pytest.mark.parametrize("case", CHOICES)
def test_a_folder_gives_one_checkpoint(way_in, folder, case):
    chosen, *others = CHOICES[case]
    write(folder, NEW, *chosen)
    for names in others:
        write(folder, OLD, *names)
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


def test_an_adapter_with_its_config_is_the_model(way_in, folder):
    write(folder, NEW, "adapter_model.safetensors")
    write(folder, OLD, "optimizer.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


@pytest.mark.parametrize("target", ["gone.json", "/gone/too.json"])
@pytest.mark.parametrize("name", ["config.json", "other.index.json"])
def test_a_broken_link_that_the_model_does_not_need_changes_nothing(way_in, folder, name, target):
    write(folder, NEW, *SHARDS)
    (folder / name).symlink_to(target)
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


@pytest.mark.parametrize("path", ["", "w-1.safetensors"])
@pytest.mark.parametrize("index", ['{"weight_map": {"a": "w-1.saf', '{"weight_map": {}}', ""])
def test_numbered_files_beside_a_damaged_index_are_refused(way_in, folder, index, path):
    write(folder, NEW, "w-1.safetensors")
    (folder / "weights.index.json").write_text(index)
    assert "weights.index.json" in way_in.refusal(path)


@pytest.mark.parametrize("index", ['["documents"]', '{"documents": []}'])
def test_numbered_files_load_beside_an_index_of_something_else(way_in, folder, index):
    write(folder, NEW, "w-1.safetensors", "w-2.safetensors")
    (folder / "search.index.json").write_text(index)
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


def test_shards_that_repeat_a_name_say_how_to_load_one(way_in, folder):
    for name in shards("rows"):
        write(folder, NEW, name)
    assert "load each by a name without `-of-`" in way_in.refusal(shards("rows")[0])
    (folder / "rows-1.safetensors").symlink_to(shards("rows")[0])
    way_in.load("rows-1.safetensors")
    assert_same_arrays(way_in.arrays(), NEW)


@pytest.mark.parametrize("index", ['{"weight_map": {"a": "gone.safetensors"}}', "{"])
def test_a_stale_index_beside_the_whole_file_is_not_read(way_in, folder, index):
    write(folder, NEW, *WHOLE)
    (folder / INDEX).write_text(index)
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


def test_json_that_is_no_index_of_these_files_changes_nothing(way_in, folder):
    write(folder, NEW, "embeddings.safetensors")
    (folder / "index.json").write_text('["a list of documents"]')
    (folder / "config.json").write_text('{"time_step_limit": [0.0, Infinity]}')
    write_index(folder / "pytorch_model.bin.index.json", {"a": "pytorch_model-1.bin"})
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


@pytest.mark.parametrize(
    "names", [["w.safetensors"], [*shards("w"), "w.safetensors.index.json"]], ids=["whole", "index"]
)
def test_the_config_may_name_the_weights(way_in, folder, names):
    write(folder, OLD, *WHOLE)
    write(folder, NEW, *names)
    config = {"limit": [float("nan"), float("-inf")], "transformers_weights": names[-1]}
    (folder / "config.json").write_text(json.dumps(config))
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


@pytest.mark.parametrize(
    "checkpoints",
    [
        (["model.fp16.safetensors"], ["model.bf16.safetensors"]),
        (SHARDS, [f"model-0000{nth}-of-00003.safetensors" for nth in (1, 2)]),
        tuple([*shards(base), f"{base}.safetensors.index.json"] for base in "vw"),
    ],
    ids=["variants", "shards", "indexes"],
)
def test_a_folder_with_no_best_checkpoint_asks_for_one(way_in, folder, checkpoints):
    write(folder, NEW, *checkpoints[0])
    write(folder, {"c": sample(1), "d": sample(1)}, *checkpoints[1])
    assert "several checkpoints; name one of" in way_in.refusal("")


def test_safetensors_go_before_gguf(way_in, folder):
    write(folder, NEW, "w.safetensors")
    write_gguf(folder / "model.gguf", OLD)
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


def test_a_sentence_transformers_folder_gives_its_top_module(way_in, folder):
    (folder / "modules.json").write_text("[]")
    (folder / "2_Dense").mkdir()
    write(folder, OLD, "2_Dense/model.safetensors")
    assert "in subfolders; name one" in way_in.refusal("")
    write(folder, NEW, *WHOLE)
    way_in.load("")
    assert_same_arrays(way_in.arrays(), NEW)


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize(
    "names",
    [
        SHARDS,
        [*SHARDS, INDEX],
        shards("weights"),
        shards("model.fp16"),
        shards("model", ".fp16"),
        [f"model-0000{nth}-of-000002.safetensors" for nth in (1, 2)],
        [f"model-{nth}-of-2.safetensors" for nth in (1, 2)],
        [f"w-000{nth}-of-0002.safetensors" for nth in (1, 2)],
        [f"model_0000{nth}-of-00002.safetensors" for nth in (1, 2)],
        ["w-1-of-2.safetensors", "w-2-of-2.safetensors", "other.safetensors.index.json"],
        ["model-00001.safetensors", "model-00002.safetensors", INDEX],
    ],
    ids=lambda names: names[-1],
)
def test_half_a_model_is_refused_naming_the_missing_shard(way_in, folder, names, absent):
    write(folder, NEW, *names)
    (folder / names[absent]).unlink()
    for path in ("", names[1 - absent]):
        assert names[absent] in way_in.refusal(path, *MISSING)


@pytest.mark.parametrize("named", [0, 1])
@pytest.mark.parametrize(
    "names",
    [
        SHARDS,
        [*SHARDS, INDEX],
        shards("model.fp16"),
        [*shards("model.safetensors"), INDEX],
        ["model-1-of-2.safetensors", "model-2-of-2.safetensors"],
        ["model-00001.safetensors", "model-00002.safetensors", INDEX],
        [SHARDS[0], "extra-1.safetensors", INDEX],
        ["model-1-of-2.safetensors", "model-2-of-2.safetensors", INDEX],
    ],
    ids=" ".join,
)
def test_naming_one_shard_loads_the_whole_model(way_in, folder, names, named):
    write(folder, NEW, *names)
    write(folder, OLD, *WHOLE)
    way_in.load(names[named])
    assert_same_arrays(way_in.arrays(), NEW)


def test_a_shard_that_a_stale_index_does_not_list_goes_with_its_own_kind(way_in, folder):
    write(folder, OLD, "1.safetensors", "2.safetensors", INDEX)
    write(folder, NEW, *SHARDS)
    way_in.load(SHARDS[0])
    assert_same_arrays(way_in.arrays(), NEW)


@pytest.mark.parametrize("name", ["model.fp16.safetensors", "step-1-of-2.safetensors"])
def test_any_other_file_that_is_named_is_read_alone(way_in, folder, name):
    write(folder, NEW, name)
    write(folder, OLD, *WHOLE)
    write(folder, OLD, "step-2-of-2.safetensors")
    way_in.load(name)
    assert_same_arrays(way_in.arrays(), NEW)


@pytest.mark.parametrize("path", ["", INDEX, SHARDS[1]])
def test_a_tensor_comes_only_from_the_shard_that_the_index_names(way_in, folder, path):
    write(folder, OLD | {"a": NEW["a"], "unlisted": sample(2)}, SHARDS[0])
    write(folder, OLD | {"b": NEW["b"]}, SHARDS[1])
    write_index(folder / INDEX, dict(zip(NEW, SHARDS, strict=True)))
    way_in.load(path)
    assert_same_arrays(way_in.arrays(), NEW)


def test_a_tensor_that_is_only_in_another_shard_is_missing(way_in, folder):
    write(folder, NEW, *SHARDS)
    write_index(folder / INDEX, {"a": SHARDS[1], "b": SHARDS[0]})
    assert f'tensor "b" in "{SHARDS[0]}", which lacks it' in way_in.refusal("")


def test_an_index_that_places_a_tensor_twice_is_refused(way_in, folder):
    for shard in SHARDS:
        write(folder, NEW, shard)
    places = ", ".join(f'"a": "{shard}"' for shard in SHARDS)
    (folder / INDEX).write_text(f'{{"weight_map": {{{places}}}}}')
    assert 'more than one tensor "a"' in way_in.refusal("")


def test_an_index_cannot_name_a_file_outside_its_folder(way_in, folder):
    (folder / "model").mkdir()
    write(folder, NEW, "secret.safetensors")
    write_index(folder / "model" / INDEX, {"a": "../secret.safetensors"})
    message = way_in.refusal("model", "PATH_OUTSIDE_VOLUME", "PERMISSION_DENIED")
    assert "outside the model's folder" in message


@pytest.mark.ci
def test_a_folder_that_transformers_saved_into_gives_what_transformers_loads(by_server, folder):
    import torch
    import transformers

    sizes = dict(vocab_size=32, hidden_size=8, intermediate_size=8, max_position_embeddings=8)
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    torch.manual_seed(0)
    # Each save leaves some of the earlier ones' files behind.
    for options in [
        {"max_shard_size": 1000},
        {"max_shard_size": 1000, "variant": "fp16"},
        {},
        {"variant": "fp16"},
        {"max_shard_size": 2000},
    ]:
        transformers.BertModel(config).save_pretrained(folder, **options)
        by_server.load("")
        state = transformers.BertModel.from_pretrained(folder).state_dict()
        want = {name: tensor.numpy() for name, tensor in state.items()}
        assert_same_arrays(by_server.arrays(), want)
