from pathlib import Path

from setuptools import find_packages, setup

root = Path(__file__).parent

setup(
    name="hive-mega",
    version="0.6.0",
    description="Fast, layout-independent training of HIVE, a looped multimodal transformer",
    long_description=(root / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.14",
    packages=find_packages(include=["hive_mega*"]),
    package_data={"hive_mega": ["checkpoint/cards/*.md", "eval/page.html", "recipes/*.yaml"]},
    install_requires=(root / "requirements.txt").read_text(encoding="utf-8"),
    extras_require={
        # Later ones include a header that torch 2.16 no longer has.
        "te": ["transformer-engine[pytorch,core-cu13]==2.20.2"],
        # mosaicml-streaming's clients for stores other than S3.
        "stores": [
            "azure-identity",
            "azure-storage-blob",
            "azure-storage-file-datalake",
            "google-cloud-storage",
            "oci",
            "paramiko",
        ],
        "wandb": ["wandb>=0.25"],
        # lmms-eval imports filelock._api, which filelock 4.7 lacks; its MathVista imports Levenshtein.
        "eval": ["lmms-eval==0.7.3", "filelock<4", "Levenshtein"],
        "dev": [
            "accelerate",
            "hypothesis",
            "import-linter",
            "moto[server]",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "torchao",
            "types-PyYAML",
            "types-psutil",
            "types-tabulate",
            "types-tqdm",
        ],
    },
    entry_points={
        "console_scripts": ["hive-mega = hive_mega.cli:main"],
        "lmms_eval.models": ["hive = hive_mega.integrations.lmms.manifest:MANIFEST"],
    },
)
