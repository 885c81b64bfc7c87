"""A folder of wheels for uv, which tests keep off the network."""

import importlib.metadata
import sys
import zipfile
from pathlib import Path

# It has none of our packages, and no uv beside it.
BARE_PYTHON = str(Path(sys.base_prefix, "bin/python3"))


def make_wheel(folder, name, version):
    """The package's module holds its version."""
    folder.mkdir(exist_ok=True)
    about = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}\ndef main():\n    print('program', VERSION)\n")
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/entry_points.txt", f"[console_scripts]\n{name}-program = {name}:main\n")
        wheel.writestr(f"{about}/RECORD", "")


def repack(folder, name):
    """Make a wheel of an installed package."""
    folder.mkdir(exist_ok=True)
    installed = importlib.metadata.distribution(name)
    tag = installed.read_text("WHEEL").split("Tag: ")[-1].split()[0]
    with zipfile.ZipFile(folder / f"{name}-{installed.version}-{tag}.whl", "w") as wheel:
        for file in installed.files:
            if not {"..", "__pycache__", "tests"} & set(file.parts):
                wheel.writestr(str(file), b"" if file.name == "RECORD" else file.read_binary())


def offline(folder):
    for_uv = {"UV_OFFLINE": "1", "UV_NO_INDEX": "1", "UV_FIND_LINKS": str(folder), "UV_PYTHON_DOWNLOADS": "never"}
    return for_uv | {"PIP_CONFIG_FILE": "/dev/null"}  # A requirements.txt is installed with pip's settings.


def as_options(variables):
    return [f"--env={name}={value}" for name, value in variables.items()]
