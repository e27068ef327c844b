"""scikit-learn and SciPy on crosstie's arrays.

pip install scikit-learn
python scikit_learn.py [DEVICE]
"""

import os
import sys

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is imported.

import numpy as np
import scipy.special
import sklearn
from sklearn.datasets import make_classification
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB

import crosstie.array_api as xp

sklearn.set_config(array_api_dispatch=True)
device = sys.argv[1] if len(sys.argv) > 1 else None
features, labels = make_classification(200, 8, random_state=0)
features = features.astype(np.float32)
x, y = xp.asarray(features, device=device), xp.asarray(labels, device=device)

for model in (Ridge(solver="svd"), GaussianNB()):
    predicted = model.fit(x, y).predict(x)
    assert predicted.device == x.device
    np.testing.assert_allclose(np.asarray(predicted), model.fit(features, labels).predict(features), atol=1e-4)
    print(model, "on", predicted.device, "predicts", predicted[:4])

shares = scipy.special.softmax(x, axis=1)
np.testing.assert_allclose(np.asarray(shares), scipy.special.softmax(features, axis=1), rtol=1e-4)
print("softmax on", shares.device, "gives", shares[0, :4])
