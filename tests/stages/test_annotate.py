import pytest

from curate import (
    BoilerplateRemover,
    CurateError,
    GopherQualityFilter,
    LanguageFilter,
    PiiRedactor,
    Pipeline,
    Sampler,
    WordBlocklistFilter,
)


def test_a_column_of_the_users_is_not_replaced():
    with pytest.raises(CurateError, match=r"LanguageFilter would replace the column 'language'. Rename"):
        LanguageFilter(annotate=True)([{"text": "print the sum of both", "language": "python"}])


@pytest.mark.parametrize(
    "stage",
    [
        WordBlocklistFilter(["cat"], annotate=True),
        GopherQualityFilter(annotate=True),
        BoilerplateRemover(annotate=True),
        PiiRedactor(annotate=True),
        Sampler(rows=1, annotate=True),
    ],
    ids=lambda stage: type(stage).__name__,
)
def test_a_second_stage_does_not_erase_the_flags_of_the_first(stage):
    with pytest.raises(CurateError, match=r"would replace the column '\w+_reason'"):
        Pipeline(["a cat", "a dog"], [stage, stage]).collect()
