from crosstie.conformance.pytest_plugin import suite

test_conformance = suite("sliderule")
