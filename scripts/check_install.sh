#!/usr/bin/env bash
# Install the committed code as a user would, from a wheel and then from a git URL, and run each
# subcommand from another folder. The environment has only the dependencies that pyproject.toml
# declares, at the versions in .ci/constraints.txt. The argument is the Python to build it with.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export WANDB_MODE=offline WANDB_ERROR_REPORTING=false

git clone --quiet "$checkout" source
commit=$(git -C source rev-parse HEAD)
cp source/.ci/constraints.txt .
"$python" -m venv env
export PATH=$scratch/env/bin:$PATH

# Most of the installed modules are never imported, so compiling them all would be wasted.
pip_install() { pip install --quiet --no-compile --constraint constraints.txt "$@"; }

# It also finds an import inside a function that the commands below never reach.
check_imports() {
  pip check
  python - <<'PYTHON'
import ast, sys
from importlib.util import find_spec
from pathlib import Path

package = Path(find_spec("seqtool").origin).parent
assert package.is_relative_to(sys.prefix), f"seqtool comes from {package}"
names = set()
for file in package.rglob("*.py"):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
names = {name if name.startswith("seqtool.") else name.partition(".")[0] for name in names}
extras = {"bitsandbytes", "compressed_tensors", "gguf", "lm_eval"}
if missing := sorted(name for name in names - extras if find_spec(name) is None):
    sys.exit(f"The package imports what the installation lacks: {', '.join(missing)}")
PYTHON
}

# The settings reach the dependencies that are loaded only on demand, such as peft and the trackers.
run_every_subcommand() (
  mkdir "$1" && cd "$1"
  printf 'model: pythia-70m\ndata: sample\ndata.limit: 4\n' >small.yaml
  test "$(seqtool -sc query=zsh 'seqtool train model=pyt')" = model=pythia-70m
  seqtool collate-check +data=sample-chat model=smollm2-135m-instruct output.dir=checked
  seqtool score-logprobs model=pythia-70m 'data.text=One, two, three.' output.table=parquet output.dir=scored
  seqtool select scored --by loss --lowest 1 --output selected.jsonl
  seqtool eval-tasks model=pythia-70m task=sample-quiz data.limit=4 output.dir=quizzed
  seqtool train -cn small train.steps=1 train.lora.rank=2 'logger=[tensorboard,wandb]' output.dir=trained
  seqtool export model=trained/checkpoints/step-000001 export.merge=true export.dtype=bf16 output.dir=release
  seqtool eval-ppl -m -cn small model=pythia-70m,./release output.dir=sweep
  python -m seqtool compare sweep
  for file in {checked,quizzed,trained,sweep/1}/report.html scored/scores.{jsonl,parquet} selected.jsonl release/model.safetensors; do
    test -s "$file" || { echo "$1: $file is missing or empty." >&2 && exit 1; }
  done
)

pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source
pip_install torch==2.13.0  # first, so that no other package chooses a build of it
pip_install dist/seqtool-*.whl
check_imports
run_every_subcommand from-wheel

pip uninstall --quiet --yes seqtool
pip_install "git+file://$checkout@$commit"
check_imports
run_every_subcommand from-git
echo "The wheel and the git URL install, and every subcommand runs from each."
