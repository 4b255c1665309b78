import json

import numpy as np
import pytest

import onert_train as ot
from tests.formats.tflite_files import Sketch, normal, options, run_litert, small_network
from tests.support import assert_identical

WIRING = {
    "models": ["sum.tflite", "dense.circle"],
    "model-types": ["tflite", "circle"],
    "pkg-inputs": ["1:0:0", "0:0:1"],
    "pkg-outputs": ["0:0:0", "1:0:0"],
    "model-connect": [{"from": "1:0:0", "to": ["0:0:0"]}],
}


def package(root, manifest, batch=1):
    (root / "metadata").mkdir(parents=True)
    (root / "metadata/MANIFEST").write_text(manifest if isinstance(manifest, str) else json.dumps(manifest))
    dense, total = Sketch(), Sketch()
    weights = dense.constant(normal(3, 4), name="w")
    dense.operator("FULLY_CONNECTED", [dense.open_input(batch, 4), weights, -1], options("FullyConnected"))
    product = total.operator("MUL", [total.input(1, 3), total.constant(normal(3), name="w")])
    total.operator("ADD", [product, total.input(1, 3)])
    dense.save(root / "dense.circle", b"CIR0")
    dense.save(root / "dense.tflite")
    total.save(root / "sum.tflite")
    small_network().save(root / "small.tflite")
    return root


def test_a_single_model_trains_like_its_file(tmp_path):
    root, tuned = package(tmp_path, {"models": ["small.tflite"]}), []
    for source in (root, root / "small.tflite"):
        trainer = ot.Trainer(ot.load(source), loss="mse", optimizer=ot.optimizers.SGD(0.1))
        trainer.step(normal(2, 4, 4, 1), normal(2, 3))
        trainer.export(tmp_path / "out.tflite")
        tuned.append({**trainer.weights, "file": np.fromfile(tmp_path / "out.tflite", np.uint8)})
    assert_identical(*tuned)


def test_a_package_is_exported_as_a_package(tmp_path):
    root, x = package(tmp_path / "source", {"models": ["./dense.circle"]}), normal(1, 4)
    (root / "empty.cfg").touch()
    source = root
    for name in ("tuned", "tuned.zip", "again", "tuned"):
        model = ot.replace_head(ot.load(source), ["ant", "bee"], seed=len(name))
        trainer = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.1))
        with pytest.raises(ot.Error, match="loaded from"):
            trainer.export(source)
        trainer.export(source := tmp_path / name)
        np.testing.assert_allclose(ot.Session(ot.load(source)).run([x])[0], trainer.predict(x), rtol=1e-5)
    old, new = (
        {x.name: x.read_bytes() for x in top.rglob("*") if x.is_file()} for top in (root, tmp_path / "again")
    )
    assert new == old | {"dense.circle": new["dense.circle"]}
    assert new["dense.circle"][4:8] == b"CIR0"
    with pytest.raises(ot.Error, match="other files than a package"):
        trainer.export(tmp_path)


@pytest.mark.parametrize("batch", [1, -1])
def test_several_models_run_as_one_but_do_not_train(tmp_path, batch):
    model, x, offset = ot.load(package(tmp_path, WIRING, batch)), normal(2, 4), normal(2, 3)
    totals, hiddens = ot.Session(model).run([x, offset])
    for at in (slice(1), slice(1, 2)):
        (hidden,) = run_litert(tmp_path / "dense.tflite", [x[at]])
        np.testing.assert_allclose(hiddens[at], hidden, rtol=1e-5)
        np.testing.assert_allclose(
            totals[at], *run_litert(tmp_path / "sum.tflite", [hidden, offset[at]]), rtol=1e-5
        )
    assert [layer.position for layer in model.layers] == [0, 1, 2]
    assert [(w.name, w.layers[0].position) for w in ot.list_weights(model)] == [("1/w", 2), ("0/w", 0)]
    with pytest.raises(ot.Error, match="several models only runs inference"):
        ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD())


def test_without_wiring_the_first_model_runs(tmp_path):
    model = ot.load(package(tmp_path, {"models": ["dense.circle", "sum.tflite"]}))
    np.testing.assert_allclose(
        ot.Session(model).run([normal(1, 4)])[0], normal(1, 4) @ normal(3, 4).T, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("{", "not JSON"),
        ("[]", "JSON object"),
        ({"models": []}, "names no model"),
        ({"models": "sum.tflite"}, "list of strings"),
        ({"models": ["sum.tflite", "absent.tflite"]}, "does not exist"),
        ({"models": ["sum.tflite", "."]}, "is a folder"),
        ({"models": ["sum.tflite", "a\0b"]}, "not a path"),
        ({"models": ["sum.tflite", "../outside.tflite"]}, "inside the package"),
        ({"models": ["sum.tflite", "link.tflite"]}, "inside the package"),
        ({"model-types": ["tflite"]}, "has 1 entries"),
        ({"model-types": ["tflite", "tvn"]}, "of the type 'tvn'"),
        ({"pkg-inputs": ["1:0:0"]}, "0:0:1 must be fed once, but is fed 0"),
        ({"pkg-inputs": ["1:0:0", "0:0:1", "0:0:0"]}, "0:0:0 must be fed once, but is fed 2"),
        ({"pkg-outputs": []}, "no outputs"),
        ({"pkg-outputs": ["2:0:0"]}, "no output 2:0:0"),
        ({"pkg-outputs": ["0:1:0"]}, "subgraph 1"),
        ({"pkg-outputs": ["0:-1"]}, "model:subgraph:index"),
        (
            {"pkg-inputs": ["0:0:0", "0:0:1"], "model-connect": [{"from": "0:0:0", "to": ["1:0:0"]}]},
            r"1:0:0 takes float32\[1, 4\], but output 0:0:0 gives float32\[1, 3\]",
        ),
        (
            {
                "pkg-inputs": ["0:0:1"],
                "model-connect": [*WIRING["model-connect"], {"from": "0:0:0", "to": ["1:0:0"]}],
            },
            "cycle",
        ),
    ],
)
def test_faults_are_named(tmp_path, change, message):
    root = package(tmp_path / "package", change if isinstance(change, str) else WIRING | change)
    (root / "link.tflite").symlink_to(small_network().save(tmp_path / "outside.tflite"))
    with pytest.raises(ot.Error, match=message):
        ot.load(root)


def test_a_plain_folder_is_no_package(tmp_path):
    with pytest.raises(ot.Error, match="lacks metadata/MANIFEST"):
        ot.load(tmp_path)
