//! What the program has said about each buffer.

/// What the program has said about a buffer, for it to read back.
#[derive(Default)]
pub struct BufferSettings {
    /// Whether plain copies and fills wait even when they stay within the GPU.
    pub sync_memops: bool,
    pub advice: Advice,
}

/// The advice on each page of a buffer, up to the last that has any.
#[derive(Default)]
pub struct Advice(pub(crate) Vec<Page>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Page {
    pub(crate) read_mostly: bool,
    pub(crate) coarse: bool,
    pub(crate) preferred: Option<i32>,
    pub(crate) prefetched: Option<i32>,
    /// A bit for each GPU.
    pub(crate) accessed_by_gpus: u64,
    pub(crate) accessed_by_cpu: bool,
}
