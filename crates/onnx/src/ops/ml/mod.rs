//! The `ai.onnx.ml` domain: the models and preprocessing steps of scikit-learn and its relatives.

mod ensemble;
mod linear;
mod preprocessing;

mod forest;
mod splits;

mod attributes;
mod scores;

use super::translation::Family;
use super::translation::Translation::{Many, One};

pub(super) const OPS: Family = &[
    (
        "ArrayFeatureExtractor",
        One(preprocessing::extract_features),
    ),
    ("Binarizer", One(preprocessing::binarizer)),
    ("FeatureVectorizer", One(preprocessing::feature_vectorizer)),
    ("Imputer", One(preprocessing::imputer)),
    ("LabelEncoder", One(preprocessing::label_encoder)),
    ("LinearClassifier", Many(linear::classifier)),
    ("LinearRegressor", One(linear::regressor)),
    ("Normalizer", One(preprocessing::normalizer)),
    ("OneHotEncoder", One(preprocessing::one_hot_encoder)),
    ("Scaler", One(preprocessing::scaler)),
    ("TreeEnsemble", One(ensemble::tree_ensemble)),
    ("TreeEnsembleClassifier", Many(ensemble::classifier)),
    ("TreeEnsembleRegressor", One(ensemble::regressor)),
    ("ZipMap", One(scores::zip_map)),
];
