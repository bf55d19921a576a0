//! The input generators that the fuzz targets share.

pub mod input;
