"""Write NEZHA's logits and gradients for each row length, with transformers 4.57.6.

Arguments: MODEL_DIRECTORY INPUT_PATH OUTPUT_PATH
"""

import sys

import transformers
from safetensors.torch import load_file, save_file

model_directory, input_path, output_path = sys.argv[1:]
assert transformers.__version__ == "4.57.6"
model_class = transformers.NezhaForMaskedLM
model, loading_info = model_class.from_pretrained(model_directory, output_loading_info=True)
assert not loading_info["missing_keys"], loading_info
results = {}
for length, (ids, type_ids) in load_file(input_path).items():
    model.eval().zero_grad()
    output = model(ids[None], token_type_ids=type_ids[None], labels=ids[None])
    output.loss.backward()
    results[f"{length}/logits"] = output.logits[0]
    for name, parameter in model.named_parameters():
        results[f"{length}/{name}"] = parameter.grad
save_file(results, output_path)
