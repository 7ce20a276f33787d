"""Trials that fetch a preset's files in the function still train together."""

import pytest
from huggingface_hub import hf_hub_download
from support.together import RATES, plain, run

pytestmark = [pytest.mark.jax, pytest.mark.download, pytest.mark.usefixtures("runtime")]


def fetching(*arguments):
    hf_hub_download("timm/resnet18.a1_in1k", "config.json")
    return plain(*arguments)


def test_asking_the_hub_for_a_cached_file_shares_nothing():
    try:
        hf_hub_download("timm/resnet18.a1_in1k", "config.json")
    except Exception as error:
        pytest.skip(f"The preset cannot be downloaded: {type(error).__name__}: {error}")
    ran = run(fetching)
    assert (ran.together, ran.note) == (len(RATES), "")
