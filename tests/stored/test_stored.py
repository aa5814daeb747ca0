"""What users stored with a released version still opens, whole."""

import json
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ucl_dist
from tests.images import write_image
from tests.stored.make import COMMANDS, MAPPED, NETWORKS, PANORAMAS, arguments
from tests.tiny import losses, rescore
from ucl_dist.cli import main
from ucl_dist.config.data import Data
from ucl_dist.config.schema import Model
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.manifest import MANIFEST, origin_of
from ucl_dist.engine.checkpoints import Checkpoints
from ucl_dist.experiments import migrations
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run, find_runs
from ucl_dist.reporting.comparison import compare
from ucl_dist.runtime.errors import UserError

# Each archive, and the hash that names its run's default folder.
RELEASED = {"format-1": "9c48b2f3bb"}


def unpack(name):
    subprocess.run(["tar", "-xf", Path(__file__).with_name(f"{name}.tar.xz")], check=True)


@pytest.mark.parametrize("name", RELEASED)
def test_shards_checkpoints_and_run_folders_open(name):
    pytest.importorskip("ffcv")
    unpack(name)
    finished, stopped = Run(Path("finished")), Run(Path("stopped"))
    assert finished.record()["id"] == RELEASED[name]
    assert main(["status", "."]) == main(["report", "."]) == main(["export", "finished"]) == 0
    again = rescore(finished.path, overrides=["train.device=cpu"])["knn"]["within_task"]["by_task"]
    assert again == finished.results()["knn"]["within_task"]["matrix"][-1]
    assert finished.results()["backward_crops"] == finished.results()["crops"]

    assert "[superseded: atd of release 0.1.0, atd at revision 1]" in compare([stopped])[0].method
    assert Checkpoints(stopped.path / "checkpoints").newest()[1]["steps"] == len(stopped.metrics())
    assert main(["train", "-c", "stopped/config.yaml"]) == 2  # its method has been corrected


@pytest.fixture
def expected(without_reports):
    unpack("format-1-methods")
    return json.loads(Path("expected.json").read_text())


def command_with(word):
    return next(command for command in COMMANDS if word in command)


def matrices(knn):
    return {name: scores and scores["matrix"] for name, scores in knn.items()}


CORRECTED = [command for command in COMMANDS if {"der", "si", "atd"} & set(command.split())]


@pytest.mark.parametrize("command", CORRECTED)
def test_a_run_of_a_corrected_method_opens_and_is_left_as_it_is(expected, command):
    run = Run(Path("runs", expected[command]["run"]))
    assert "at revision 1]" in compare([run])[0].method
    assert main(["eval", str(run.path), "--task", "0"]) == main(arguments(command)) == 0
    assert (len(run.record()["starts"]), len(find_runs([Path("runs")]))) == (1, len(COMMANDS) + 1)


@pytest.mark.parametrize("command", [command for command in COMMANDS if command not in CORRECTED])
def test_the_same_command_finds_its_run_and_goes_on_to_the_same_losses(expected, command):
    assert main([*arguments(command), *["model.bn_views=null"] * ("scale" in command)]) == 0  # its preset has changed
    assert len(find_runs([Path("runs")])) == len(COMMANDS)
    run = Run(Path("runs", expected[command]["run"]))
    assert len(run.record()["starts"]) == 2
    np.testing.assert_allclose(losses(run), expected[command]["losses"], rtol=1e-9)
    assert matrices(run.results()["knn"]) == matrices(expected[command]["knn"])
    assert run.record()["tracker_id"] == run.path.name[-10:]  # and so is the same run in W&B


@pytest.mark.parametrize("word", ["pnn", "data.per_class"])
def test_a_finished_run_is_scored_again_on_the_images_that_it_drew(expected, word):
    command = command_with(word)
    run, knn = Run(Path("finished", expected[command]["run"])), expected[command]["knn"]["within_task"]
    assert rescore(run.path, overrides=["train.device=cpu"])["knn"]["within_task"]["by_task"] == knn["matrix"][-1]
    for k in (1, 5):
        assert main([*arguments(command), f"run_dir={run.path}", f"eval.k={k}"]) == 0
    assert run.results()["knn"]["within_task"]["matrix"] == knn["matrix"]
    assert sorted(results["scoring"]["eval.k"] for results in run.all_results()) == [1, 5, 5]
    assert {**knn, "mean_over": "tasks"} in [results["knn"]["within_task"] for results in run.all_results()]


def test_old_and_new_seeds_are_averaged_only_where_they_drew_the_same_images(expected):
    keys = ["eval.bank_per_class=null", "eval.test_per_class=null", "runs_dir=finished"]
    for word in ("pnn", "data.per_class"):
        for seed in (0, 1):
            assert main([*arguments(command_with(word)), *keys, f"seed={seed}"]) == 0
    assert len(find_runs([Path("finished")])) == 4
    groups = [group for group in compare(find_runs([Path("finished")])) if not group.identity["eval.test_per_class"]]
    assert sorted((group.method.split()[0], group.seeds) for group in groups) == [
        ("simsiam", [0]),
        ("simsiam", [1]),
        ("simsiam+pnn", [0, 1]),
    ]


def test_once_a_finished_run_has_been_found_new_test_images_only_score_it_again(expected):
    line = [*arguments(command_with("pnn")), "runs_dir=finished"]
    assert main(line) == 0
    write_image(Path("images/test/a/new.png"), 99)
    assert main(line) == 0
    assert sorted(len(run.all_results()) for run in find_runs([Path("finished")])) == [1, 3]


def test_an_old_run_of_an_edited_plug_in_is_another_run(expected):
    Path("mine.py").write_text(Path("mine.py").read_text().replace("square", "abs"))
    assert main([*arguments(command_with("mine.py")), "train.stop_after=0"]) == 0
    assert len(find_runs([Path("runs")])) == len(COMMANDS) + 1


def test_format_2_opens_resumes_and_gets_an_honest_baseline(without_reports):
    unpack("format-2")
    assert main(["status", "."]) == main(["report", "finished"]) == 0
    for command, then in json.loads(Path("expected.json").read_text()).items():
        run = Run(Path("runs", then["run"]))
        start = ucl_dist.load_encoder(run.path, "untrained").state_dict()
        assert main(arguments(command)) == 0
        np.testing.assert_allclose(losses(run), then["losses"], rtol=1e-9)
        assert matrices(run.results()["knn"]) == matrices(then["knn"])
        for name, value in ucl_dist.load_encoder(run.path, "untrained").state_dict().items():
            assert value.equal(start[name]) == ("running" not in name)
        assert main([*arguments(command), "run_dir=anew"]) == 0
        assert run.results()["knn"] == Run(Path("anew")).results()["knn"]
        shutil.rmtree("anew")
    assert ucl_dist.load_config("folder_seq", "model.weights=exported").views.mean[0] == 0.4914
    assert main(["export", str(run.path), "--out", "exported"]) == 0
    assert not Path("exported/embeddings.npz").exists()


@pytest.mark.parametrize("root", ["images", "gone"])
def test_shards_of_format_1_stay_and_learn_their_images_hashes(root):
    pytest.importorskip("ffcv")
    unpack("format-2")
    files = sorted(Path("shards-alone").glob("*.beton"))
    old, new = (
        prepare(Data(root=r, shards=s, tasks=3)).manifest for r, s in ((root, "shards-alone"), ("images", "new"))
    )
    assert (old.fingerprint, old.image_hashes.tolist()) == (new.fingerprint, new.image_hashes.tolist())
    assert sorted(Path("shards-alone").glob("*.beton")) == files


def test_an_earlier_squeezenet_keeps_the_classifier_that_it_was_trained_with():
    unpack("format-2")
    stored = json.loads(next(Path("runs").glob("*/run.json")).read_text())
    stored["identity"]["model.backbone"] = "torchvision/squeezenet1_1"
    arguments = {"num_classes": migrations.record(stored, {})["identity"]["model.args.num_classes"]}
    spec = Model(backbone="torchvision/squeezenet1_1", args=arguments)
    assert "classifier.1.weight" in Registry().backbone(spec).build(spec).state_dict()


def test_a_run_that_kept_copies_goes_on_with_them(without_reports):
    for name, seed in ("a1", 1), ("a2", 2), ("a3", 2), ("a4", 3), ("b1", 4), ("b2", 5), ("b3", 6):
        write_image(Path("photos", name[0], f"{name}.png"), seed)
    config = ucl_dist.load_config("folder_seq", "debug", "data.root=photos", "data.loader=direct", "run_dir=run")
    config.data._keeps_copies = True
    run = Run(ucl_dist.train(config.model_copy(update={"train": config.train.model_copy(update={"stop_after": 1})})))
    # As the migration finds it in a config.yaml that has `keep_copies: true`.
    unpack("format-1")
    stored = json.loads(Path("stopped/run.json").read_text())
    assert not migrations.record(stored, {"data": {"keep_copies": "false"}})["keeps_copies"]
    kept = migrations.record(stored, {"data": {"keep_copies": "true"}})["keeps_copies"]
    (run.path / "run.json").write_text(json.dumps({**run.record(), "keeps_copies": kept}))

    assert main(["train", "-c", "run/config.yaml"]) == main(["eval", "run"]) == 0
    assert (
        sum(run.results()["images"]["stream"]) + run.results()["images"]["test"]
        == 7 - run.results()["images"]["left_out"]
    )


def test_format_3_opens_and_resumes_to_the_same_losses(without_reports):
    pytest.importorskip("timm")
    unpack("format-3")
    assert main(["status", "."]) == main(["report", "finished", "--format", "csv"]) == 0
    for command, then in json.loads(Path("expected.json").read_text()).items():
        assert_resumes(command, then)


def assert_resumes(command, then, *keys):
    assert main([*arguments(command), *keys]) == 0
    run = Run(Path("runs", then["run"]))
    assert len(run.record()["starts"]) == 2
    np.testing.assert_allclose(losses(run), then["losses"], rtol=1e-9)
    assert matrices(run.results()["knn"]) == matrices(then["knn"])
    return run


@pytest.mark.parametrize("archive", ["format-4", "format-5"])
def test_runs_and_exports_give_the_features_and_the_checksum_that_they_had(archive, without_reports):
    pytest.importorskip("timm")
    unpack(archive)
    assert main(["status", "."]) == main(["report", "finished", "--format", "csv"]) == 0
    for export in Path("exported").glob("*/"):
        then = np.load(export / "embeddings.npz")
        paths = ["images" + path.partition("/images")[2] for path in then["test_paths"]]
        for encoder in map(ucl_dist.load_encoder, (Path("finished", export.name), export)):
            np.testing.assert_allclose(encoder(encoder.preprocess(paths)), np.load(f"{export}.npy"), atol=1e-5)
            assert encoder.checksum == then["checksum"]


def test_a_run_of_format_4_without_panoramas_is_found_and_goes_on_reading_as_it_did(without_reports):
    unpack("format-4")
    command = command_with("cassle")
    run = assert_resumes(command, json.loads(Path("expected.json").read_text())[command])
    assert not ucl_dist.load_encoder(run.path).description.preprocessing.keep_panoramas


def test_a_run_of_format_5_that_shrank_panoramas_goes_on_so_and_is_not_todays_run(without_reports):
    unpack("format-5")
    expected = json.loads(Path("expected.json").read_text())
    command = command_with("minred")
    assert main([*arguments(command), "train.stop_after=0"]) == 0
    assert len(find_runs([Path("runs")])) == len(expected) + 1
    assert_resumes(command, expected[command], "data.keep_panoramas=false")

    name = expected[MAPPED]["run"]
    assert main(["train", "-c", f"runs/{name}/config.yaml"]) == 0
    np.testing.assert_allclose(losses(Run(Path("runs", name))), expected[MAPPED]["losses"], rtol=1e-9)
    embedded = np.load(ucl_dist.embed(f"runs/{name}", "images/test", "all.npz", "train.device=cpu"))
    script = runpy.run_path(f"exported/{name}/load.py")  # which holds that release's reading of a file
    panorama = PANORAMAS[1]
    then = script["load_model"]()(script["preprocess"](panorama)[None]).detach()
    encoder = ucl_dist.load_encoder(f"exported/{name}")
    assert embedded["paths"][0].endswith(panorama)
    for features in embedded["features"][:1], encoder(encoder.preprocess(panorama)):
        np.testing.assert_allclose(features, then, atol=1e-4)


def test_earlier_shards_stand_for_their_dataset_unless_they_shrank_panoramas():
    pytest.importorskip("ffcv")
    data = Data(root="gone", shards="shards-alone", tasks=3, size=8, keep_panoramas=True)
    unpack("format-4")
    assert not prepare(data).manifest.has_panoramas
    shutil.rmtree("shards-alone")
    unpack("format-5")
    with pytest.raises(UserError, match="keep_panoramas=false"):
        prepare(data)
    before = prepare(data.model_copy(update={"keep_panoramas": False})).manifest
    data = data.model_copy(update={"root": Path("images").absolute()})
    replace(before, origin=origin_of(data)).save(Path("shards-alone", MANIFEST))  # as if the dataset had not moved
    after = prepare(data).manifest
    assert [entry.panoramas for entry in after.entries] == [1, 0, 0, 1, 0, 0]
    assert len(before.files & after.files) == 4


@pytest.mark.parametrize("command", [*NETWORKS.values(), command_with("pnn")], ids=[*NETWORKS, "pnn"])
def test_an_encoder_of_format_3_gives_the_features_that_were_scored(command, without_reports, messages):
    pytest.importorskip("timm")
    unpack("format-3")
    name = json.loads(Path("expected.json").read_text())[command]["run"]
    run, export = Path("finished", name), Path("exported", name)
    scored, then = np.load(f"{export}.npy"), dict(np.load(export / "embeddings.npz"))
    paths = ["images" + path.partition("/images")[2] for path in then["test_paths"]]

    def is_as_scored(source):
        encoder = ucl_dist.load_encoder(source)
        return np.allclose(encoder(encoder.preprocess(paths)), scored, rtol=0, atol=1e-5)

    was_saved_wrongly = command == NETWORKS["padded"]
    assert np.allclose(then["test_features"], scored, rtol=0, atol=1e-5) != was_saved_wrongly
    assert is_as_scored(run)
    assert is_as_scored(shutil.copytree(export, run / "export" / "task-002"))
    if was_saved_wrongly:  # away from its run, nothing tells how it was trained
        assert not is_as_scored(export)
        assert "does not record whether its network pads" in messages.text
    elif command == NETWORKS["mish"]:
        assert is_as_scored(export)
        model = ucl_dist.load_config("folder_seq", f"model.weights={export}").model
        assert (model.activation, model.norm) == ("mish", "group")
    assert main(["export", str(run), "--out", str(export)]) == 0
    assert is_as_scored(export)
    assert (export / "trained_on.npy").exists()
