"""How soon the command line answers: python -m benchmarks.start_up"""

from statistics import median

from benchmarks.machine import run_dapt

RECIPE = "recipes/real_estate/adapt.yaml"

if __name__ == "__main__":
    for status, arguments in [(0, ["--help"]), (1, ["train", RECIPE, "train.setps=1"])]:
        seconds = median(run_dapt(*arguments, status=status).seconds for _ in range(5))
        print(f"dapt {' '.join(arguments)}: {seconds:.2f} s")
