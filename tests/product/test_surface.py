"""What was released keeps working."""

import json
import lzma
from pathlib import Path

import pytest

from tests.product.surface import collect_surface
from tests.product.test_docs import VALIDATOR
from tests.resources import FIXTURES


@pytest.mark.slow
def test_everything_in_release_1_2_is_still_there():
    released = Path(__file__).with_name("released_surface.txt").read_text().splitlines()
    assert len(released) > 1000
    assert sorted(set(released) - collect_surface()) == []


@pytest.mark.parametrize("version", ["1.0.0", "1.1.0"])
def test_json_from_an_earlier_release_matches_the_current_schema(version):
    results = json.loads(lzma.decompress((FIXTURES / f"results/{version}.json.xz").read_bytes()))
    assert len(results) >= 15
    for result in results:
        assert result["nsysan_version"] == version
        VALIDATOR.validate(result)
