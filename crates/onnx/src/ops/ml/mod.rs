//! The `ai.onnx.ml` domain: the models and preprocessing steps of scikit-learn and its relatives.
//!
//! A classifier with one score for two classes follows ONNX Runtime, as exporters expect, and takes no
//! `post_transform` but `LOGISTIC`. In these cases ONNX Runtime departs from ONNX's text, and Tenside
//! follows the text:
//!
//! - With votes for both of two classes, the label is that of the higher score.
//! - A target that gets no vote still gets its base value.
//! - A regressor with one target has its `post_transform` applied.
//! - In `TreeEnsemble`, `post_transform` 1 is softmax and 2 is logistic, and a set holds exactly its
//!   members.
//! - Of a key that `LabelEncoder` has twice, the last counts.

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
