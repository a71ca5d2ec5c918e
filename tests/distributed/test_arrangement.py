"""Which layout a job gets, and which it is refused."""

import gc
import os

import psutil
import pytest
import torch

import tiny
import truetune
from training_kit import check, chosen
from truetune.engine.memory import bytes_of
from truetune.engine.mesh import tensor_parallel
from truetune.engine.mesh.meeting import Seat
from truetune.engine.mesh.shards import Shards
from truetune.engine.mesh.shelf import Shelf, layers_of
from truetune.engine.objectives import NextToken
from truetune.options import Options


def test_a_model_is_sharded_when_a_replica_does_not_fit_and_is_never_whole(tmp_path, monkeypatch):
    def fill(self, layer, fill=Shelf.fill):
        fill(self, layer)
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        held = bytes_of(getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
        (tmp_path / f"held-{os.getpid()}").write_text(str(held - bytes_of(self.stored.values())))

    monkeypatch.setattr(Shelf, "fill", fill)
    model = tiny.save(tmp_path, num_hidden_layers=8, intermediate_size=2048)  # 25 MiB of state
    report = check(model, method="full", devices=2, max_memory="24MiB", device="cpu")
    assert report.ok
    assert (chosen(report, "shard"), chosen(report, "optimizer")) == ("on", "adamw")
    whole = (tmp_path / "model.safetensors").stat().st_size
    at_last_layer = [int(path.read_text()) / whole for path in tmp_path.glob("held-*")]
    assert len(at_last_layer) == 2
    assert all(0.5 < share < 0.75 for share in at_last_layer), at_last_layer


def test_layers_stay_in_the_checkpoints_file_until_they_are_filled(tmp_path):
    tiny.model(num_hidden_layers=4).bfloat16().save_pretrained(tmp_path)
    shelf = Shelf("none")
    checkpoint = shelf.reader(str(tmp_path), NextToken(), False)
    layers = layers_of(checkpoint.load(torch.device("cpu"), torch.float32)[0])
    maps = psutil.Process().memory_maps(grouped=False)
    spans = [[int(end, 16) for end in m.addr.split("-")] for m in maps if str(tmp_path) in m.path]
    weights = [parameter for layer in layers for parameter in layer.parameters()]
    for parameter in weights:
        assert any(low <= shelf.stored[parameter].data_ptr() < high for low, high in spans)
    assert len({parameter.data_ptr() for parameter in weights}) <= len(weights) / 4

    shelf.fill(layers[1])
    assert torch.equal(layers[1].mlp.up_proj.weight, shelf.stored[layers[1].mlp.up_proj.weight])
    assert layers[2].mlp.up_proj.weight.data_ptr() == layers[3].mlp.up_proj.weight.data_ptr()


def test_a_sharded_rank_gives_back_what_it_frees(llama, monkeypatch):
    def measure(self, *args, measure=Shards.measure):
        large = torch.empty(2**30, dtype=torch.uint8)  # never touched
        mapped = psutil.Process().memory_info().vms
        del large
        assert psutil.Process().memory_info().vms < mapped - 2**29
        return measure(self, *args)

    monkeypatch.setattr(Shards, "measure", measure)
    assert check(llama, devices=2, shard="on", device="cpu").ok


def test_a_wrong_split_is_found_before_training(llama, monkeypatch):
    monkeypatch.setattr(tensor_parallel, "_leave", lambda axis, block, args, output: output)
    with pytest.raises(truetune.UsageError, match="differs from the whole one's"):
        check(llama, tensor_parallel=2, device="cpu")


def test_a_model_whose_products_are_fused_is_not_split(tmp_path):
    with pytest.raises(truetune.UsageError, match=r"qkv_proj .* Use --shard on"):
        check(tiny.save(tmp_path, "phi3"), tensor_parallel=2, device="cpu")


def test_yaml_takes_on_and_off_as_they_are_written(tmp_path):
    for word in ("on", "off", "auto"):
        (tmp_path / "job.yaml").write_text(f"shard: {word}")
        assert Options.gather(tmp_path / "job.yaml").shard == word


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"devices": 3, "tensor_parallel": 2}, "must divide the number of devices, 3"),
        ({"devices": 10_000}, "not 10000. Lower --devices"),
        ({"devices": 2, "shard": "on", "dora": True}, "--dora needs whole .* --shard off"),
        ({"tensor_parallel": 2, "quantize": "4bit"}, "4bit needs whole .* --tensor-parallel out"),
    ],
)
def test_refusals_name_the_way_past(llama, options, said):
    with pytest.raises(truetune.UsageError, match=said):
        check(llama, device="cpu", **options)


@pytest.mark.parametrize(
    ("variable", "text"),
    [("RANK", "2"), ("WORLD_SIZE", ""), ("MASTER_PORT", "port"), ("LOCAL_WORLD_SIZE", "0")],
)
def test_a_launchers_bad_variable_is_named(monkeypatch, variable, text):
    good = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    for name, value in good.items():
        monkeypatch.setenv(name, value)
    assert Seat.given() == Seat(1, 2, 0, 1)
    monkeypatch.setenv(variable, text)
    with pytest.raises(truetune.UsageError, match=f"^{variable} is '{text}'"):
        Seat.given()
