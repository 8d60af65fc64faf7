//! Tests of the three public functions on generated files. The Python suite compares them with Pillow.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::LazyLock;

use jpeg_encoder::ColorType;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tenside_core::error::Reason;
use tenside_core::kernel::{PictureFilter, Scaling};

use super::*;
use crate::samples::{self, gradient, noise, size};

const FILTERS: [PictureFilter; 4] = [
    PictureFilter::Nearest,
    PictureFilter::Bilinear,
    PictureFilter::Bicubic,
    PictureFilter::Lanczos,
];

static SMALL_FILES: LazyLock<Vec<(String, Vec<u8>)>> =
    LazyLock::new(|| samples::every_kind(size(35, 19)));

thread_local! {
    static WATCHED: Cell<Option<&'static Budget>> = const { Cell::new(None) };
    static ALLOCATED: Cell<i64> = const { Cell::new(0) };
    static MOST_UNRESERVED: Cell<i64> = const { Cell::new(0) };
    static MOST_RESERVED: Cell<u64> = const { Cell::new(0) };
}

/// Compares what a thread has allocated with what it has reserved at that moment.
struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every call goes on to the system's allocator unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size() as i64);
        if let Some(budget) = WATCHED.get() {
            MOST_UNRESERVED.set(
                MOST_UNRESERVED
                    .get()
                    .max(ALLOCATED.get() - budget.used() as i64),
            );
            MOST_RESERVED.set(MOST_RESERVED.get().max(budget.used()));
        }
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED.set(ALLOCATED.get() - layout.size() as i64);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `work`, and checks that it allocates nothing unreserved and gives every reservation back.
fn watched<T>(work: impl FnOnce(&Arc<Budget>, &Cancel) -> Result<T>) -> Result<T> {
    thread_local! {
        static BUDGET: &'static Arc<Budget> = Box::leak(Box::new(Budget::server(1 << 30)));
    }
    let budget = BUDGET.with(|budget| *budget);
    ALLOCATED.set(0);
    MOST_UNRESERVED.set(0);
    MOST_RESERVED.set(0);
    WATCHED.set(Some(budget));
    let result = work(budget, &Cancel::default());
    WATCHED.set(None);
    assert_eq!(budget.used(), 0);
    // An error's message is not reserved, nor is what a damaged lossy WebP asks for and never touches.
    if result.is_ok() {
        assert_eq!(MOST_UNRESERVED.get(), 0);
    }
    result
}

fn canvas(size: PictureSize, old: u8) -> Vec<u8> {
    vec![old; size.height * size.width * CHANNELS]
}

fn decoded(file: &[u8]) -> Result<Vec<u8>> {
    let mut pixels = canvas(read_size(file)?, 0xa5);
    watched(|budget, cancel| decode(file, &mut pixels, budget, cancel))?;
    Ok(pixels)
}

fn fitted_over(old: u8, file: &[u8], fit: &Fit) -> Result<Vec<u8>> {
    let mut pixels = canvas(fit.size, old);
    let size = watched(|budget, cancel| decode_fitted(file, fit, &mut pixels, budget, cancel))?;
    assert_eq!(size, read_size(file)?);
    Ok(pixels)
}

fn fitted(file: &[u8], fit: &Fit) -> Vec<u8> {
    fitted_over(0xa5, file, fit).unwrap()
}

fn fit(scaling: Scaling, filter: PictureFilter, size: PictureSize) -> Fit {
    Fit {
        scaling,
        filter,
        size,
        fill: 9,
    }
}

fn grey_png(width: usize, greys: &[u8]) -> Vec<u8> {
    samples::png_with(size(width, greys.len() / width), greys, |_| {})
}

fn greys(rgb: &[u8]) -> Vec<u8> {
    assert!(rgb.chunks(3).all(|pixel| pixel == [pixel[0]; 3]));
    rgb.iter().copied().step_by(3).collect()
}

fn position(file: &[u8], bytes: &[u8]) -> usize {
    memchr::memmem::find(file, bytes).unwrap()
}

#[test]
fn lossless_files_give_their_pixels() {
    for size in [size(1, 1), size(3, 2), size(67, 45), size(300, 70)] {
        let rgb = noise(size.height * size.width * 3);
        for file in [
            samples::png(size, &rgb, 1),
            samples::interlaced_png(size, &rgb),
            samples::lossless_webp(size, &rgb, None),
        ] {
            assert_eq!(read_size(&file).unwrap(), size);
            assert_eq!(decoded(&file).unwrap(), rgb);
        }
    }
}

#[test]
fn every_kind_of_jpeg_is_near_its_source() {
    let size = size(131, 77);
    for (name, file) in samples::colour_jpegs(size) {
        let pixels = decoded(&file).unwrap_or_else(|error| panic!("{name}: {error}"));
        let differences = pixels.iter().zip(gradient(size));
        let largest = differences.map(|(&a, b)| a.abs_diff(b)).max().unwrap();
        assert!(largest <= 8, "{name}: {largest}");
    }
}

#[test]
fn png_samples_become_rgb_as_in_pillow() {
    use ::png::{BitDepth::*, ColorType::*};
    let pair = |colours, depth, row: &[u8]| {
        let file = samples::png_with(size(2, 1), row, |info| {
            info.color_type = colours;
            info.bit_depth = depth;
            info.palette = (colours == Indexed).then(|| vec![1, 2, 3, 4, 5, 6].into());
        });
        decoded(&file).unwrap()
    };
    assert_eq!(greys(&pair(Grayscale, Two, &[0b0111_0000])), [85, 255]);
    assert_eq!(greys(&pair(Grayscale, Sixteen, &[0, 77, 1, 0])), [77, 255]);
    assert_eq!(
        greys(&pair(GrayscaleAlpha, Sixteen, &[1, 2, 0, 0, 5, 6, 7, 8])),
        [1, 5]
    );
    assert_eq!(
        pair(Rgba, Eight, &[1, 2, 3, 0, 4, 5, 6, 99]),
        [1, 2, 3, 4, 5, 6]
    );
    assert_eq!(pair(Indexed, Four, &[0x19]), [4, 5, 6, 0, 0, 0]);
}

#[test]
fn an_animations_first_frame_lies_on_black() {
    let still = samples::lossless_webp(size(1, 2), &[7, 7, 7, 8, 8, 8], None);
    let frame = [
        &[1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0],
        &still[12..],
    ]
    .concat();
    let chunks = [
        samples::webp_chunk(b"VP8X", &[2, 0, 0, 0, 2, 0, 0, 2, 0, 0]),
        samples::webp_chunk(b"ANIM", &[255; 6]),
        samples::webp_chunk(b"ANMF", &frame),
    ];
    let pixels = decoded(&samples::webp_of_chunks(&chunks.concat())).unwrap();
    assert_eq!(greys(&pixels), [0, 0, 7, 0, 0, 8, 0, 0, 0]);
}

#[test]
fn every_orientation_is_made_upright() {
    let stored: Vec<u8> = (1..=6).flat_map(|grey| [grey; 3]).collect();
    let upright = [
        [1, 2, 3, 4, 5, 6],
        [3, 2, 1, 6, 5, 4],
        [6, 5, 4, 3, 2, 1],
        [4, 5, 6, 1, 2, 3],
        [1, 4, 2, 5, 3, 6],
        [4, 1, 5, 2, 6, 3],
        [6, 3, 5, 2, 4, 1],
        [3, 6, 2, 5, 1, 4],
    ];
    for (code, expected) in (1..).zip(upright) {
        let jpeg = samples::jpeg(size(3, 2), &stored, ColorType::Rgb, |encoder| {
            encoder.add_exif_metadata(&samples::exif(code)).unwrap();
        });
        let width = if code < 5 { 3 } else { 2 };
        assert_eq!(read_size(&jpeg).unwrap(), size(width, 6 / width));
        let png = samples::png(size(3, 2), &stored, code);
        let webp = samples::lossless_webp(size(3, 2), &stored, Some(code));
        for file in [png, webp] {
            assert_eq!(read_size(&file).unwrap(), size(width, 6 / width));
            assert_eq!(greys(&decoded(&file).unwrap()), expected);
        }
    }
}

#[test]
fn each_filter_gives_pillows_values() {
    let source = [0, 255, 30, 200, 90, 90, 255];
    let expected: [[&[u8]; 2]; 4] = [
        [
            &[255, 200, 90],
            &[0, 255, 255, 30, 200, 200, 90, 90, 90, 255],
        ],
        [
            &[116, 131, 149],
            &[0, 140, 199, 41, 141, 162, 90, 90, 164, 255],
        ],
        [
            &[115, 125, 154],
            &[0, 150, 223, 33, 145, 178, 87, 76, 167, 255],
        ],
        [
            &[116, 124, 155],
            &[0, 157, 230, 34, 136, 194, 83, 59, 174, 255],
        ],
    ];
    for (filter, results) in FILTERS.into_iter().zip(expected) {
        for result in results {
            for (width, size) in [(7, size(result.len(), 1)), (1, size(1, result.len()))] {
                let fit = fit(Scaling::Exact(size), filter, size);
                assert_eq!(greys(&fitted(&grey_png(width, &source), &fit)), result);
            }
        }
    }
}

#[test]
fn the_odd_column_is_cropped_or_added_on_the_right() {
    let file = grey_png(4, &[1, 2, 3, 4]);
    let on = |canvas| {
        let fit = fit(Scaling::ShorterSide(1), PictureFilter::Bicubic, canvas);
        greys(&fitted(&file, &fit))
    };
    assert_eq!(on(size(1, 1)), [2]);
    assert_eq!(on(size(7, 1)), [9, 1, 2, 3, 4, 9, 9]);
    assert_eq!(on(size(3, 2)), [1, 2, 3, 9, 9, 9]);
}

#[test]
fn a_thin_picture_costs_only_what_shows() {
    let file = grey_png(1, &[77; 60_000]);
    for filter in FILTERS {
        for side in [256, usize::MAX] {
            let pixels = fitted(
                &file,
                &fit(Scaling::ShorterSide(side), filter, size(224, 224)),
            );
            assert_eq!(pixels, canvas(size(224, 224), 77));
            assert!(MOST_RESERVED.get() < 2 << 20);
        }
    }
}

#[test]
fn reservations_cover_large_wide_and_tall_pictures() {
    for picture in [size(1100, 900), size(16_000, 9), size(3, 16_000)] {
        for (name, file) in samples::every_kind(picture) {
            let fit = fit(Scaling::Inside, PictureFilter::Lanczos, size(20, 30));
            println!("{name} of {picture:?}");
            decoded(&file).unwrap();
            fitted(&file, &fit);
        }
    }
    let widest = size(MAX_SIDE, 6);
    decoded(&samples::png(widest, &canvas(widest, 1), 1)).unwrap();
}

#[test]
fn reservations_cover_metadata_and_prefix_codes() {
    let profiled = samples::jpeg(size(1, 1), &[0], ColorType::Luma, |encoder| {
        encoder.add_icc_profile(&noise(3 << 20)).unwrap();
    });
    decoded(&profiled).unwrap();
    let turned = samples::png_with(size(2, 1), &[1, 2], |info| {
        let xmp = " ".repeat(1_000_000) + "<tiff:Orientation>2<";
        let mut text = ::png::text_metadata::ITXtChunk::new("XML:com.adobe.xmp", xmp);
        text.compressed = true;
        info.utf8_text.push(text);
    });
    assert_eq!(greys(&decoded(&turned).unwrap()), [2, 1]);
    assert_eq!(
        decoded(&samples::webp_with_code_groups(10_000)).unwrap(),
        [0; 3]
    );
}

#[test]
fn a_lack_of_memory_is_refused() {
    for (name, file) in &*SMALL_FILES {
        let mut pixels = canvas(size(35, 19), 0);
        let result = decode(
            file,
            &mut pixels,
            &Budget::server(64 << 10),
            &Cancel::default(),
        );
        assert_eq!(result.unwrap_err().reason, Reason::MemoryLimit, "{name}");
    }
}

#[test]
fn a_cancel_stops_every_decoder_midway() {
    for (name, file) in samples::every_kind(size(40, 200)) {
        let cancel = Cancel::default();
        let mut rows = 0;
        let result = Header::read(&file).unwrap().decode(&cancel, &mut |_| {
            cancel.stop();
            rows += 1;
            Ok(())
        });
        assert_eq!(result.unwrap_err().reason, Reason::Cancelled, "{name}");
        assert_eq!(rows, 1, "{name}");
    }
}

#[test]
fn a_panic_while_decoding_is_invalid_data() {
    let header = Header::read(&SMALL_FILES[0].1).unwrap();
    let result = header.decode(&Cancel::default(), &mut |_| panic!("as a library might"));
    assert_eq!(result.unwrap_err().reason, Reason::InvalidData);
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    for (name, file) in &*SMALL_FILES {
        // A PNG is whole without its last chunk.
        let end = file.len() - if name.ends_with("PNG") { 12 } else { 0 };
        for len in 0..end {
            let reason = decoded(&file[..len]).err().map(|error| error.reason);
            assert_eq!(reason, Some(Reason::InvalidData), "{len} bytes of {name}");
        }
    }
}

#[test]
fn a_jpeg_whose_last_scan_ends_early_is_refused() {
    for (name, file) in SMALL_FILES
        .iter()
        .filter(|(name, _)| name.ends_with("JPEG"))
    {
        let last_scan = memchr::memmem::rfind(file, b"\xff\xda").unwrap();
        // The last byte may hold so little that the guard's first bits pass for it.
        for len in last_scan + 2..file.len() - 4 {
            let result = decoded(&[&file[..len], b"\xff\xd9"].concat());
            assert!(result.is_err(), "{len} of {} bytes of {name}", file.len());
        }
    }
}

#[test]
fn a_png_with_a_wrong_checksum_is_refused() {
    let mut data = fdeflate::compress_to_vec(&[0, 1, 2, 3]);
    let file = |data: &[u8]| samples::png_of_chunks(size(1, 1), false, data);
    assert_eq!(decoded(&file(&data)).unwrap(), [1, 2, 3]);
    let mut wrong_crc = file(&data);
    *wrong_crc.iter_mut().nth_back(12).unwrap() ^= 1;
    *data.last_mut().unwrap() ^= 1;
    for file in [wrong_crc, file(&data)] {
        assert_eq!(decoded(&file).unwrap_err().reason, Reason::InvalidData);
    }
}

#[test]
fn a_progressive_jpeg_that_lacks_refining_bits_is_refused() {
    let file = samples::jpeg(size(64, 8), &noise(512), ColorType::Luma, |encoder| {
        encoder.set_progressive(true);
    });
    // The DC scan now leaves out one bit of each of the eight blocks, for a last scan to add.
    let mut body = file[..file.len() - 2].to_vec();
    let first_scan = position(&body, b"\xff\xda");
    let mut refining = body[first_scan..first_scan + 10].to_vec();
    body[first_scan + 9] = 0x01;
    refining[9] = 0x10;
    let with = |bits: &[u8]| decoded(&[&body, &refining, bits, b"\xff\xd9"].concat());
    with(&[0x55]).unwrap();
    assert!(with(&[]).unwrap_err().message.contains("ends early"));
}

#[test]
fn stray_and_trailing_bytes_change_no_jpeg() {
    for (name, file) in SMALL_FILES
        .iter()
        .filter(|(name, _)| name.ends_with("JPEG"))
    {
        let (start, rest) = file.split_at(position(file, b"\xff\xdb"));
        let untidy = [
            start,
            b"stray\0\xff\xff",
            rest,
            b"\xff\xd8\xff\xda\0\x02more",
        ]
        .concat();
        assert_eq!(decoded(&untidy).unwrap(), decoded(file).unwrap(), "{name}");
    }
}

#[test]
fn limits_are_refused_from_the_header() {
    let claim = |size| read_size(&samples::png_of_chunks(size, false, &[0]));
    assert_eq!(claim(size(10_000, 10_000)).unwrap(), size(10_000, 10_000));
    let mut jpeg = SMALL_FILES[0].1.clone();
    let frame = position(&jpeg, b"\xff\xc0");
    jpeg[frame + 5..frame + 9].fill(0xfe);
    let webp_canvas = samples::webp_chunk(b"VP8X", &[0xff; 10]);
    for result in [
        claim(size(10_001, 10_000)),
        claim(size(1, MAX_SIDE + 1)),
        claim(size(u32::MAX as usize, u32::MAX as usize)),
        read_size(&jpeg),
        read_size(&samples::webp_of_chunks(&webp_canvas)),
    ] {
        assert_eq!(result.unwrap_err().reason, Reason::LimitExceeded);
    }
    assert_eq!(claim(size(0, 5)).unwrap_err().reason, Reason::InvalidData);
}

#[test]
fn too_many_scans_are_refused() {
    let file = samples::jpeg(size(8, 8), &noise(64), ColorType::Luma, |encoder| {
        encoder.set_progressive(true);
    });
    let (body, end) = file.split_at(file.len() - 2);
    let scans = body[position(body, b"\xff\xda")..].repeat(100);
    let error = decoded(&[body, &scans, end].concat()).unwrap_err();
    assert_eq!(error.reason, Reason::LimitExceeded);
}

#[test]
fn other_formats_are_named() {
    let cases: [(&[u8], &str); 14] = [
        (b"", "empty"),
        (b"GIF89a\x01\0", "GIF"),
        (b"BM\x3a\0\0\0\0\0\0\0\x36", "BMP"),
        (b"II*\0\x08\0\0\0", "TIFF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "AVIF"),
        (b"\xef\xbb\xbf<?xml version=\"1.0\"?>\n<svg>", "SVG"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"/9j/4AAQSkZJRg", "base64"),
        (b"data:image/png;base64,iVBORw0KGgo", "data: URL"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x89PNG\n\x1a\n\0\0\0\rIHDR", "handled as text"),
        (b"\xff\xd8\xff\xc9\0\x02", "arithmetic"),
        (b"cat.jpg\n", r#"starts with "cat.jpg\n""#),
    ];
    for (file, words) in cases {
        let error = read_size(file).unwrap_err();
        assert_eq!(error.reason, Reason::InvalidData);
        assert!(error.message.contains(words), "{error}");
    }
}

fn sizes(most: usize) -> impl Strategy<Value = PictureSize> {
    let side = || prop_oneof![1..4_usize, 1..=most];
    (side(), side()).prop_map(|(width, height)| size(width, height))
}

fn fits() -> impl Strategy<Value = Fit> {
    let scaling = prop_oneof![
        sizes(120).prop_map(Scaling::Exact),
        (1..80_usize).prop_map(Scaling::ShorterSide),
        Just(Scaling::Cover),
        Just(Scaling::Inside),
    ];
    (scaling, select(&FILTERS), sizes(70))
        .prop_map(|(scaling, filter, size)| fit(scaling, filter, size))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_fit_overwrites_the_canvas_and_ignores_how_the_picture_is_stored(
        picture in sizes(150),
        code in 1..=8_u8,
        fit in fits(),
    ) {
        let stored = samples::png(picture, &noise(picture.height * picture.width * 3), code);
        let upright = samples::png(read_size(&stored)?, &decoded(&stored)?, 1);
        prop_assert_eq!(fitted_over(0, &stored, &fit)?, fitted_over(255, &upright, &fit)?);
    }

    #[test]
    fn a_crop_is_the_middle_of_the_whole(
        picture in sizes(150),
        shown in sizes(40),
        margins in sizes(60),
        filter in select(&FILTERS),
    ) {
        let file = samples::png(picture, &noise(picture.height * picture.width * 3), 1);
        let resized = size(shown.width + margins.width, shown.height + margins.height);
        let whole = fitted(&file, &fit(Scaling::Exact(resized), filter, resized));
        let rows = whole.chunks(resized.width * 3).skip(margins.height / 2).take(shown.height);
        let middle: Vec<_> = rows.map(|row| &row[margins.width / 2 * 3..][..shown.width * 3]).collect();
        prop_assert_eq!(fitted(&file, &fit(Scaling::Exact(resized), filter, shown)), middle.concat());
    }

    #[test]
    fn a_damaged_file_is_decoded_or_refused(changes in vec(any::<(Index, u8)>(), 1..4)) {
        for (name, file) in &*SMALL_FILES {
            let mut file = file.clone();
            for (index, byte) in &changes {
                *index.get_mut(&mut file) = *byte;
            }
            if read_size(&file).is_ok_and(|size| size.height * size.width > 1 << 16) {
                continue;
            }
            let fit = fit(Scaling::Cover, PictureFilter::Bilinear, size(5, 4));
            if let Err(error) = fitted_over(0, &file, &fit) {
                let is_expected = matches!(error.reason, Reason::InvalidData | Reason::LimitExceeded);
                prop_assert!(is_expected && !error.message.contains("gave up"), "{name}: {error}");
            }
        }
    }
}
