"""The manual agrees with the code: its commands and programs run, and its names exist."""

import ast
import gzip
import inspect
import pkgutil
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from functools import cache
from os.path import expandvars
from pathlib import Path

import click
import edfio
import msgspec
import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from h5py import File
from PIL import Image

import hpcdl
import hpcdl.torch
from hpcdl import cli
from hpcdl.config import Config
from hpcdl.export.onnx.graph import Graph
from hpcdl.launch.preemption import listening
from hpcdl.mpi.launcher import mpiexec_command
from hpcdl.native.layers.registry import LAYERS
from hpcdl.recipes import recipes
from hpcdl.torch.objectives import LOSSES, METRICS
from hpcdl.training.definitions import MODELS
from tests.data.test_importers import idx
from tests.data.test_media import stages, tone
from tests.reference_pages import commands, pages
from tests.support import ROOT, blobs, run, succeeded, user_environment, write_dataset

GENERATED = "commands.md", "config.md"
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
WRITTEN = {name: text for name, text in sorted(PAGES.items()) if name not in GENERATED}
EXAMPLES = {path.read_text(): f"examples/{path.name}" for path in ROOT.glob("examples/*.py")}
# A fenced block with its language, or an indented line that starts hpcdl or one of the examples.
STEP = re.compile(
    r"^```(\w+)\n((?s:.*?))^```|^    (?:(?:mpirun|srun) .*? )?((?:hpcdl|python examples/).*)", re.M
)
# These need a GPU or take long, and have tests of their own. Here they are only parsed.
ONLY_PARSED = "doctor", "kernels"
QUICK = "--set=train.epochs=1", "--set=train.device=cpu", "--set=train.threads=1"
ADDED_OPTIONS = {
    "train": QUICK,
    "crossval": QUICK,
    "sweep": (*QUICK, "--trials=2"),
    "submit": ("--dry-run",),
}


def steps(page):
    """Returns a page's commands and fenced blocks in order, as (language, text)."""
    found = STEP.findall(WRITTEN[page].replace("\\\n", ""))
    return [(language or "shell", block or line) for language, block, line in found]


def blocks(page, language):
    return [text for kind, text in steps(page) if kind == language]


def converted(page):
    (diff,) = blocks(page, "diff")
    return "".join(re.findall(r"^[+ ](.*\n)", diff, re.M))


def inline_code(text):
    return re.findall("`([^`]+)`", re.sub("(?s)```.*?```", "", text))


def pixels(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(99, size=(count, *shape), dtype=np.uint8)


def write_images(folder, images):
    Path(folder).mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{number}.png")


def write_table(name, header, row):
    x, y = blobs(60)
    rows = (row.format(x=x[n], y=y[n], odd=n % 2, group=n % 5) for n in range(60))
    Path(name).write_text("\n".join([header, *rows]))


def write_splits():
    for seed, name in enumerate(["train", "valid", "test"]):
        write_dataset(name, *blobs(60, seed))


def write_fashion_mnist():
    y = np.arange(200, dtype=np.uint8) % 2
    for seed, split in enumerate(["train", "t10k"]):
        x = pixels(200, 28, 28, seed=seed) + 99 * y[:, None, None]
        for name, values in ("images-idx3", x), ("labels-idx1", y):
            Path(f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(idx(values)))


def prepare_readme():
    write_table("table.csv", "a,b,outcome", "{x[0]},{x[1]},{y}")
    model = torch.nn.Linear(7, 3)
    return {
        "hpcdl": hpcdl,
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "criterion": torch.nn.CrossEntropyLoss(),
        "dataset": torch.utils.data.TensorDataset(*map(torch.tensor, blobs(60))),
    }


def prepare_data():
    write_table("patients.csv", "a,patient,outcome", "{x[0]},{group},{y}")


def prepare_pytorch():
    """Writes train.py: the converted side of the page's diff, after what it takes as given."""
    given = (
        "import torch\n"
        "def Net(): return torch.nn.Linear(2, 2)\n"
        "from torch.optim.lr_scheduler import OneCycleLR\n"
        "criterion, dataset = torch.nn.MSELoss(), [(torch.ones(2), torch.ones(2))] * 40\n"
    )
    Path("train.py").write_text(given + converted("pytorch.md"))


def prepare_groups():
    given = (
        "import torch\n"
        "from torch.distributed.fsdp import fully_shard\n"
        "class Net(torch.nn.Sequential):\n"
        "    def __init__(self): super().__init__(torch.nn.Linear(2, 2)); self.blocks = [*self]\n"
        "criterion, dataset = torch.nn.MSELoss(), [(torch.ones(2), torch.ones(2))] * 8\n"
    )
    Path("train.py").write_text(given + converted("groups.md"))


def prepare_targets():
    write_table("notes.csv", "a,asthma,diabetes", "{x[0]},{odd},1")
    write_table("papers.csv", "a,topics", "{x[0]},topic {y}|field {odd}")
    write_images("scans/images", pixels(4, 8, 8))
    write_images("scans/masks", np.uint8([0, 1, 255])[pixels(4, 8, 8) % 3])
    with File("flow.nc", "w") as file:
        file["start"], file["u"], file["v"] = np.random.default_rng(0).normal(size=(3, 9, 4, 4))


def prepare_recipes():
    for seed, split in enumerate(["train", "test"]):
        for animal in "cat", "dog":
            write_images(f"photos/{split}/{animal}", pixels(2, 40, 40, 3, seed=seed))
        rows = [f"{split}{number}.wav,{text}" for number, text in enumerate(["ab", "ba"])]
        Path(f"{split}.csv").write_text("\n".join(["path,text", *rows]))
    Image.fromarray(pixels(40, 40, 3)).save("new.jpg")
    for number, name in enumerate(["train0", "train1", "test0", "test1", "new"]):
        soundfile.write(f"{name}.wav", tone(300 + 200 * number, 8000, 0.3), 8000)
    Path("cifar-10-batches-bin").mkdir()
    for seed, name in enumerate(["data_batch_1", "test_batch"]):
        np.c_[np.uint8([0, 1]), pixels(2, 3072, seed=seed)].tofile(
            f"cifar-10-batches-bin/{name}.bin"
        )
    Path("sleep-cassette").mkdir()
    for subject in "00", "01", "70":
        night = edfio.Edf(
            [
                edfio.EdfSignal(
                    tone(1 + int(subject), 100, 90),
                    100,
                    label="EEG Fpz-Cz",
                    physical_dimension="uV",
                )
            ]
        )
        night.write(f"sleep-cassette/SC4{subject}1E0-PSG.edf")
        hypnogram = edfio.Edf([], annotations=stages(*"W2R"))
        hypnogram.write(f"sleep-cassette/SC4{subject}1EC-Hypnogram.edf")
    night.write("new-night.edf")


def prepare_cluster():
    write_splits()
    hpcdl.train("teacher", "train", "run", overrides={"train.epochs": 1})


def prepare_studies():
    write_splits()
    Path("features").mkdir()
    for night in range(10):
        x, y = blobs(12, night)
        np.savez(f"features/SC40{night // 2}{night % 2}.npz", X=x, y=y)
    Path("folds.json").write_text(*blocks("studies.md", "json"))


def prepare_export():
    for name, count in ("train", 8), ("test", 4):
        write_dataset(name, pixels(count, 32, 32, 3), np.arange(count) % 2)
    hpcdl.train("cnn", "train", "run", overrides={"train.epochs": 1, "train.device": "cpu"})
    return {"hpcdl": hpcdl, "images": pixels(2, 32, 32, 3)}


def prepare_models():
    write_dataset("train", pixels(8, 6, 6, 3), np.arange(8) % 2)


# For each page: what makes the files and names that it assumes, and files that it must then write.
WALKTHROUGHS = {
    "README.md": (prepare_readme, ["run/best.h5", "mine/final.h5"]),
    "cluster.md": (prepare_cluster, ["run/summary.json"]),
    "data.md": (prepare_data, ["train/manifest.json"]),
    "exchanges.md": (write_splits, ["run/trace.json"]),
    "export.md": (prepare_export, ["model.safetensors", "tuned/best.h5"]),
    "groups.md": (prepare_groups, ["model.safetensors"]),
    "models.md": (prepare_models, ["from-toml/best.h5"]),
    "python.md": (dict, ["run/best.h5"]),
    "pytorch-models.md": (write_splits, ["from-toml/best.h5", "run/best.h5"]),
    "pytorch.md": (prepare_pytorch, ["model.pt"]),
    "recipes.md": (prepare_recipes, ["predictions.csv", "stages.csv", "texts.csv"]),
    "studies.md": (
        prepare_studies,
        [
            *("array/fold-2-seed-1/scores.json", "sweep/best.toml"),
            *("report.html", "sweep.html", "table.tex", "stages.csv"),
        ],
    ),
    "targets.md": (prepare_targets, ["train/manifest.json"]),
    "training.md": (write_splits, ["tuned/best.h5", "run/after-epoch-1/summary.json"]),
    "tutorial.md": (write_fashion_mnist, ["report.html", "mlp.onnx", "classifier.pt"]),
}


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Moves to an empty folder, and afterwards undoes what the manual's programs register."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("F", ".")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("examples").symlink_to(ROOT / "examples")
    registries = [(each, dict(each)) for each in (LAYERS, MODELS, LOSSES, METRICS)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with listening():  # the commands would otherwise keep pytest's Ctrl-C
        yield
    torch.set_num_threads(threads)
    for registry, before in registries:
        registry.clear()
        registry.update(before)


def parse(words):
    """Returns the options as the real command line reads them. It raises if they are wrong."""
    command, words = cli.hpcdl, list(words)
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    return command.make_context(command.name, words).params


def expand(word):
    return sorted(map(str, Path().glob(word))) if "*" in word else [expandvars(word)]


def last_of_each_setting(words):
    """The command refuses a key that is set twice."""
    words = "\0".join(words).replace("--set\0", "--set=").split("\0")
    keys = [each.split("=")[1] if each.startswith("--set=") else None for each in words]
    return [each for at, each in enumerate(words) if not keys[at] or keys[at] not in keys[at + 1 :]]


def run_command(line):
    """Runs a line of the manual in this process: on one rank, briefly, and without Slurm."""
    line, _, redirection = line.partition(" > ")
    program, *words = (each for word in shlex.split(line, comments=True) for each in expand(word))
    if program == "python":
        runpy.run_path(words[0], run_name="__main__")
        return
    options, name = parse(words), words[0]
    if name in ONLY_PARSED:
        return
    if name == "run" and options["group_size"]:  # a process group would outlast the test
        succeeded(run([sys.executable, options["script"]]))
        return
    if name == "run":
        runpy.run_path(str(options["script"]), run_name="__main__")
        return
    for option in {"-n", "--trials"} & {*words} if name == "sweep" else {"-n"} & {*words}:
        del words[words.index(option) : words.index(option) + 2]
    if name in ("import", "train") and "--resume" not in words:
        shutil.rmtree(options["out"], ignore_errors=True)  # a page's examples reuse their names
    end = words.index("--") if "--" in words else len(words)
    words[end:end] = ADDED_OPTIONS.get(name, ())
    if "--resume" in words:
        words.append("--set=train.epochs=2")
    words = last_of_each_setting(words)
    result = CliRunner().invoke(cli.hpcdl, words, catch_exceptions=False)
    assert result.exit_code == 0, (line, result.output)
    if name == "submit":
        assert "#SBATCH --time" in result.stdout
    if redirection:
        Path(redirection).write_text(result.stdout)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("page", WALKTHROUGHS)
def test_a_pages_commands_and_programs_run_in_order(page, shell):
    prepare, results = WALKTHROUGHS[page]
    names = {"__name__": __name__} | (prepare() or {})
    for language, text in steps(page):
        if language == "shell":
            run_command(text)
        elif text in EXAMPLES:
            names |= runpy.run_path(EXAMPLES[text], run_name="__main__")
        elif language == "python":
            exec(compile(text, page, "exec"), names)
        elif language == "toml":
            quick = {"train.epochs": 1, "train.device": "cpu"}
            hpcdl.train(tomllib.loads(text), "train", "from-toml", overrides=quick)
    assert [name for name in results if not Path(name).stat().st_size] == []


def test_every_page_with_commands_or_programs_is_run():
    """The one line of benchmarks.md needs a download. A slow test below runs its program."""
    runnable = {page for page in WRITTEN if {"shell", "python"} & dict(steps(page)).keys()}
    assert runnable == {*WALKTHROUGHS, "benchmarks.md"}


@pytest.mark.slow
def test_the_tutorial_runs_in_a_shell_on_three_ranks(shell):
    write_fashion_mnist()
    script = "\n".join(blocks("tutorial.md", "shell"))
    assert "#SBATCH --nodes=2" in succeeded(run(["bash", "-ec", script], env=user_environment()))
    assert "Validation accuracy" in Path("report.html").read_text()
    assert torch.load("classifier.pt")["1.weight"].shape == (256, 784)


def example(name, *arguments, ranks=None, **options):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return succeeded(run([*(mpiexec_command(ranks) if ranks else []), *command], **options))


@pytest.mark.slow
def test_the_python_examples_learn(shell, capsys):
    runpy.run_path("examples/train_on_arrays.py")
    accuracy, predictions = capsys.readouterr().out.splitlines()[-2:]
    assert float(accuracy) > 0.9
    assert predictions == "['left' 'left' 'right']"
    runpy.run_path("examples/cross_validate.py")
    lines = capsys.readouterr().out.splitlines()
    assert re.match(r"\| study +\| +2,400 \|", lines[2])
    assert float(lines[-1]) > 0.8
    words = example("train_with_mpi.py", "train", "big", ranks=3).splitlines()[-1]
    assert words.startswith("2 workers") and float(words.split()[-1]) > 0.9


@pytest.mark.slow
def test_the_examples_of_sweeps_and_targets_run(tmp_path):
    """On little made-up data."""
    for subject in range(5):
        np.savez(
            tmp_path / f"SC40{subject}1E0.npz", **dict(zip("xy", blobs(30, subject), strict=True))
        )
    assert "Compared with default" in example("sweep_sleep.py", ".", "2", "1", cwd=tmp_path)
    rows = (
        f"{x[0]},{'uv'[int(x[1] > 40)]},{'bad' if y == 1 else 'good'}\n"
        for x, y in zip(*blobs(300), strict=True)
    )
    (tmp_path / "table.csv").write_text("a,b,y\n" + "".join(rows))
    lines = example("rare_class.py", "table.csv", "y", "bad", "1", cwd=tmp_path).splitlines()
    assert lines[1].startswith("hpcdl") and float(lines[1].split()[1]) > 0.7
    mean, _, ours = example("heat_surrogate.py", "200", "3", cwd=tmp_path).splitlines()[-3:]
    assert float(ours.split()[-1]) < float(mean.split()[-1])


def test_each_example_is_named_and_shown_as_it_is():
    named = set(re.findall(r"`examples/(\w+\.py)`", "".join(WRITTEN.values())))
    assert named == {path.name for path in ROOT.glob("examples/*.py")}
    shown = r"(?s)This\sis\s`(examples/\w+\.py)`:\n\n```python\n(.*?)```"
    listings = dict(re.findall(shown, "".join(WRITTEN.values())))
    assert len(listings) == 3
    assert listings == {name: (ROOT / name).read_text() for name in listings}


def test_the_reference_is_fresh():
    generated = pages()
    assert {name: PAGES[name] for name in generated} == generated, "run `make reference`"


def test_every_key_layer_and_recipe_is_in_the_manual():
    tables = msgspec.to_builtins(Config())
    keys = [f"{name}.{key}" for name, table in tables.items() for key in table]
    assert [name for name in [*keys, *LAYERS] if f"`{name}`" not in PAGES["config.md"]] == []
    assert [name for name in recipes() if f"| `{name}` |" not in PAGES["recipes.md"]] == []


def user_code():
    """Returns the inline code of the pages for users."""
    others = "architecture.md", "benchmarks.md", "development.md"
    return inline_code("".join(text for name, text in WRITTEN.items() if name not in others))


def test_the_commands_and_options_in_the_text_exist():
    options = {
        path: {name for each in command.params for name in each.opts + each.secondary_opts}
        for path, command in commands()
    }
    of_other_programs = {"--mpi", "--hint", "--export", "--comment"}
    anywhere = of_other_programs.union(*options.values())
    for code in user_code():
        used = set(re.findall(r"(?:^| )(--?[a-z][a-z-]*)", code))
        if words := re.search(r"(?:^| )hpcdl ((?:import )?[a-z]+)(.*)", code):
            assert set(re.findall(r" (--?[a-z][a-z-]*)", words[2])) <= options[words[1]], code
        elif code.startswith("-"):
            assert used <= anywhere, code


def test_the_config_keys_in_the_text_exist():
    tables = msgspec.to_builtins(Config())
    suffixes = "py", "log", "h5", "onnx", "safetensors"  # of files, such as train.log
    for code in user_code():
        for table, key in re.findall(r"(?<![\w./])(\w+)\.([a-z]\w*)", code):
            assert table not in tables or key in suffixes or key in tables[table], code


def test_the_python_names_and_keywords_in_the_text_exist(shell):
    write_splits()
    hpcdl.train("teacher", "train", "run", overrides={"train.epochs": 1})
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    owners = {
        "run": hpcdl.torch.elastic(model, optimizer, [1, 2], 2, 1, "script"),
        "trained": hpcdl.load("run"),
        "writer": hpcdl.ShardWriter("new"),
        "graph": Graph,
    }
    checked = set()
    for code in user_code():
        if not (found := re.fullmatch(r"(\w+)\.([\w.]+)(?:\((.*)\))?", code)):
            continue
        owner, name, arguments = found.groups()
        if owner == "hpcdl" and name != "def":
            value = pkgutil.resolve_name(f"{owner}.{name}")
        elif owner in owners:
            assert hasattr(type(owners[owner]), name) or hasattr(owners[owner], name), code
            value = getattr(owners[owner], name) if arguments else None
        else:
            continue
        checked.add(name)
        if arguments:
            words = [each.strip() for each in arguments.split(",") if "*" not in each]
            keywords = {each.partition("=")[0]: None for each in words if "=" in each}
            inspect.signature(value).bind(*(each for each in words if "=" not in each), **keywords)
    assert {"train", "torch.elastic", "torch.Muon", "append", "predict", "progress"} <= checked


def test_the_keywords_of_elastic_are_those_in_the_manual():
    table = re.search(r"(?s)\| keyword \|.*?\n\n", PAGES["pytorch.md"])[0]
    shown = inline_code(" ".join(re.findall(r"^\|(.*?)\|", table, re.M)))
    assert set(shown) == set(list(inspect.signature(hpcdl.torch.elastic).parameters)[6:])


def test_the_files_that_the_manual_points_to_exist():
    folders = "benchmarks/", "examples/", "hpcdl/", "jobs/", "kernels/", "tests/"
    paths = [code for code in inline_code("".join(WRITTEN.values())) if code.startswith(folders)]
    assert paths
    assert [path for path in paths if not (ROOT / path.split()[0]).exists()] == []


@cache
def source_strings():
    """Returns the package's strings except docstrings, with "…" for an f-string's fields."""
    strings = []
    for path in ROOT.glob("hpcdl/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None
            elif isinstance(node, ast.JoinedStr):
                parts = (p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
                strings.append("".join(parts))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.append(node.value)
    return strings


def test_the_table_of_environment_variables_matches_the_source():
    code = "".join(path.read_text() for path in ROOT.glob("hpcdl/**/*.py"))
    template = (ROOT / "jobs/submit.template").read_text()
    # Names with a launcher's or library's prefix, and any others given to os.environ directly.
    prefixed = r"\b(?:HPCDL|SLURM|OMPI?|PMIX?|PALS|MPI4PY)_\w+|CUDA_VISIBLE_DEVICES|MPI_LOCALRANKID"
    used = set(re.findall(prefixed, " ".join([*source_strings(), template])))
    used |= set(re.findall(r"""(?:environ(?:\.\w+\(|\[)|getenv\()["'](\w+)""", code))
    used |= set(re.findall(r'"(\w+)" (?:not )?in os\.environ', code))
    used |= {"TMPDIR", "HPCDL_SRUN_MPI"}  # which tempfile and jobs/*.sbatch read
    rows = re.findall(r"^\|(.*?)\|", PAGES["environment.md"], re.M)
    assert set(inline_code(" ".join(rows))) == used


def test_every_message_in_troubleshooting_is_in_the_source():
    phrases = re.findall(r"^\| `(.*?)` \|", PAGES["troubleshooting.md"], re.M)
    source = "\n".join(source_strings())
    assert len(phrases) > 20
    assert [phrase for phrase in phrases if phrase not in source] == []
