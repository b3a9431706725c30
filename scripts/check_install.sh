#!/usr/bin/env bash
# Install the committed code as a user would, and run each subcommand from another folder.
# The argument is a Python that has the dependencies: the new environment borrows them from it.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
"$python" -m pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source
"$python" -m venv env
env/bin/python -m pip uninstall --quiet --yes setuptools  # it would hide the newer, borrowed one
site='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$site" >"$(env/bin/python -c "$site")/dependencies.pth"

install() {
  env/bin/python -m pip install --quiet --no-deps --force-reinstall "$1"
  env/bin/python -c 'import sys, seqtool.conf; assert seqtool.conf.__file__.startswith(sys.prefix)'
}

install "git+file://$checkout"
env/bin/seqtool collate-check +data=sample-chat model=smollm2-135m-instruct output.dir=checked

install dist/seqtool-*.whl
env/bin/python -m pip check
small=(model=pythia-70m data.limit=6)
env/bin/seqtool collate-check +data=sample "${small[@]}" output.dir=checked
env/bin/seqtool score-logprobs +data=sample-pairs "${small[@]}" output.dir=scored
env/bin/seqtool eval-tasks task=sample-quiz "${small[@]}" output.dir=quizzed
env/bin/seqtool train +data=sample "${small[@]}" train.steps=1 output.dir=trained
env/bin/seqtool eval-ppl -m +data=sample data.limit=6 model=pythia-70m,trained/model output.dir=sweep
env/bin/python -m seqtool compare sweep
env/bin/seqtool export model=trained/checkpoints/step-000001 export.dtype=bf16 output.dir=release
for file in {checked,quizzed,trained,sweep/1}/report.html scored/scores.jsonl release/model.safetensors; do
  test -s "$file"
done
echo "The wheel and the git URL install, and every subcommand runs."
