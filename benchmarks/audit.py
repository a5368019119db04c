"""`audit` beside cleanlab on Imagenette's own noisy labels, with the same features.

cleanlab is given five-fold probabilities of scikit-learn's logistic regression on the
length-normalised features, and needs `pip install cleanlab`. Images are embedded once, and cached.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize

import imgtoolkit as itk
from imgtoolkit.engine.embeddings import embed
from imgtoolkit.experiments.auditing import _pretrained
from imgtoolkit.experiments.backbones import DEFAULT_MODEL


def cleanlab_flags(data: itk.ImageData, inverse_strength: float) -> set[str]:
    (engine, options), loaders = _pretrained(data, DEFAULT_MODEL), (data.train, data.valid)
    prepared = (replace(own._prepared_with(options), batch_size=32) for own in loaders)
    features = torch.cat([embed(engine, loader, data.root) for loader in prepared])
    labels = np.concatenate([own.labels for own in loaders])
    head, folds = (
        LogisticRegression(C=inverse_strength, max_iter=500),
        StratifiedKFold(shuffle=True, random_state=0),
    )
    chances = cross_val_predict(head, normalize(features), labels, cv=folds, method="predict_proba")
    paths = np.concatenate([own.paths for own in loaders])
    return set(paths[find_label_issues(labels, chances, n_jobs=1)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="noisy_imagenette.csv")
    parser.add_argument("folder", type=Path, help="holds train/ and val/")
    args = parser.parse_args()

    table = pd.read_csv(args.table)
    for noise in (0, 5, 25):
        column = f"noisy_labels_{noise}"
        data = itk.ImageData.from_csv(
            args.table, root=args.folder, label_column=column, cache=False
        )
        paths = table["path"].map(lambda path, root=data.root: str(root / path))
        is_wrong, found = table[column] != table["noisy_labels_0"], itk.audit(data).frame
        flags = {"audit": set(found.query("issue == 'label'")["path"])}
        flags |= {f"cleanlab, C={c}": cleanlab_flags(data, c) for c in (1, 10)}
        for name, flagged in flags.items():
            said = paths.isin(flagged)
            score = f"F1 {f1_score(is_wrong, said):.3f}, " if noise else ""
            alarms = said[~is_wrong].mean()
            print(f"{noise}% noise, {name}: {score}{alarms:.2%} of clean labels flagged")
        print("copies:", (found["issue"] == "copy").sum(), flush=True)
