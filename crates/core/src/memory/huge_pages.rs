//! Transparent huge pages, and a way to ask for them in memory that the pool does not own.

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Makes the page faults of a large, new allocation several times cheaper. The system may ignore
/// it.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub fn advise_huge_pages(bytes: &mut [u8]) {
    use rustix::mm::{Advice, madvise};

    let start = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
    let len = (bytes.len() - start) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies in `bytes`, and this advice changes no contents.
        let _ = unsafe {
            madvise(
                bytes[start..].as_mut_ptr().cast(),
                len,
                Advice::LinuxHugepage,
            )
        };
    }
}

#[cfg(not(target_os = "linux"))]
pub fn advise_huge_pages(_: &mut [u8]) {}
