//! The named dims of the models' inputs and outputs. A `dim!` of the same name is another dim.

crate::dim!(
    /// The sequences or images that a model takes at once.
    pub Batch,
    /// The positions of a sequence.
    pub Seq,
    /// The tokens that a model knows.
    pub Vocab,
    /// The rows of an image.
    pub Height,
    /// The columns of an image.
    pub Width,
    /// What a classifier tells apart.
    pub Classes,
    /// The features that an encoder has for a token, a text or an image.
    pub HiddenSize,
    /// The frequencies of a spectrogram.
    pub Bands,
    /// The moments of a spectrogram.
    pub Frames,
);
