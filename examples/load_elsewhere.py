"""Ask a published model, with only torch and Transformers: python examples/load_elsewhere.py NAME_OR_FOLDER"""

import json
import sys
from pathlib import Path

from transformers import AutoModel

questions = json.loads(Path(__file__).with_name("teams.json").read_text())
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)  # This runs the repository's code.
print(json.dumps(model.decide("My parcel is a week late.", questions)["team"]))
