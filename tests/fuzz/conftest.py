import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # its modules import each other by name, as they do under `run.py`
