//! Generates picture files for the tests.

use jpeg_encoder::{ColorType, SamplingFactor};
use tenside_core::kernel::PictureSize;

pub const fn size(width: usize, height: usize) -> PictureSize {
    PictureSize { height, width }
}

pub fn noise(len: usize) -> Vec<u8> {
    let states = std::iter::successors(Some(1_u32), |state| {
        Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))
    });
    states.map(|state| (state >> 24) as u8).take(len).collect()
}

/// RGB that changes slowly enough for JPEG to keep it.
pub fn gradient(PictureSize { height, width }: PictureSize) -> Vec<u8> {
    let pixel = |at: usize| [at % width * 255 / width, at / width * 255 / height, 70];
    let samples = (0..height * width).flat_map(pixel);
    samples.map(|sample| sample as u8).collect()
}

/// Big-endian EXIF with nothing but an orientation.
pub fn exif(code: u8) -> Vec<u8> {
    [
        b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0",
        &[code][..],
        &[0; 6],
    ]
    .concat()
}

pub fn png(size: PictureSize, rgb: &[u8], orientation: u8) -> Vec<u8> {
    png_with(size, rgb, |info| {
        info.color_type = png::ColorType::Rgb;
        info.exif_metadata = Some(exif(orientation).into());
    })
}

pub fn png_with(size: PictureSize, rows: &[u8], set: impl FnOnce(&mut png::Info)) -> Vec<u8> {
    let mut info = png::Info::with_size(size.width as u32, size.height as u32);
    set(&mut info);
    let mut file = Vec::new();
    let mut encoder = png::Encoder::with_info(&mut file, info).unwrap();
    encoder.set_compression(png::Compression::Fast);
    encoder
        .write_header()
        .unwrap()
        .write_image_data(rows)
        .unwrap();
    file
}

/// An RGB picture in the seven passes of the standard's 8×8 pattern.
pub fn interlaced_png(size: PictureSize, rgb: &[u8]) -> Vec<u8> {
    let pattern = [
        "16462646", "77777777", "56565656", "77777777", "36463646", "77777777", "56565656",
        "77777777",
    ];
    let mut rows = Vec::new();
    for pass in b'1'..=b'7' {
        for (y, row) in rgb.as_chunks::<3>().0.chunks(size.width).enumerate() {
            let pixels = row.iter().zip(pattern[y % 8].bytes().cycle());
            let pixels = pixels.filter(|&(_, owner)| owner == pass);
            let row: Vec<u8> = pixels.flat_map(|(pixel, _)| *pixel).collect();
            if !row.is_empty() {
                rows.push(0);
                rows.extend(row);
            }
        }
    }
    png_of_chunks(size, true, &fdeflate::compress_to_vec(&rows))
}

/// An 8-bit RGB file with any size in its header and any bytes as its data.
pub fn png_of_chunks(size: PictureSize, is_interlaced: bool, data: &[u8]) -> Vec<u8> {
    let chunk = |named: &[u8]| {
        let len = (named.len() as u32 - 4).to_be_bytes();
        [&len, named, &crc32fast::hash(named).to_be_bytes()].concat()
    };
    let [width, height] = [size.width, size.height].map(|side| (side as u32).to_be_bytes());
    let head = [
        &b"IHDR"[..],
        &width,
        &height,
        &[8, 2, 0, 0, is_interlaced.into()],
    ];
    let chunks = [&head.concat(), &[b"IDAT", data].concat(), &b"IEND"[..]].map(chunk);
    [crate::png::SIGNATURE, &chunks.concat()].concat()
}

pub type JpegEncoder<'a> = jpeg_encoder::Encoder<&'a mut Vec<u8>>;

pub fn jpeg(
    size: PictureSize,
    pixels: &[u8],
    colours: ColorType,
    set: impl FnOnce(&mut JpegEncoder),
) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new(&mut file, 95);
    set(&mut encoder);
    let encoded = encoder.encode(pixels, size.width as u16, size.height as u16, colours);
    encoded.unwrap();
    file
}

/// The gradient, in each way that a JPEG file can hold colour.
pub fn colour_jpegs(size: PictureSize) -> Vec<(String, Vec<u8>)> {
    let rgb = gradient(size);
    let inks = rgb.chunks(3).flat_map(|rgb| [!rgb[0], !rgb[1], !rgb[2], 0]);
    let inks: Vec<u8> = inks.collect();
    let mut files = Vec::new();
    for (colours, pixels, [x, y]) in [
        (ColorType::Rgb, &rgb, [1, 1]),
        (ColorType::Rgb, &rgb, [2, 2]),
        (ColorType::Rgb, &rgb, [4, 1]),
        (ColorType::Cmyk, &inks, [1, 1]),
        (ColorType::CmykAsYcck, &inks, [2, 2]),
    ] {
        for coding in [
            "baseline",
            "restarts",
            "separate scans",
            "progressive",
            "progressive restarts",
        ] {
            let file = jpeg(size, pixels, colours, |encoder| {
                encoder.set_sampling_factor(SamplingFactor::from_factors(x, y).unwrap());
                encoder.set_progressive(coding.contains("progressive"));
                encoder.set_restart_interval(if coding.contains("restarts") { 3 } else { 0 });
                encoder.set_optimized_huffman_tables(coding == "separate scans");
            });
            files.push((format!("{colours:?} {x}x{y} {coding} JPEG"), file));
        }
    }
    files
}

pub fn webp_chunk(kind: &[u8], content: &[u8]) -> Vec<u8> {
    let len = (content.len() as u32).to_le_bytes();
    [kind, &len, content, &[0][..content.len() % 2]].concat()
}

pub fn webp_of_chunks(chunks: &[u8]) -> Vec<u8> {
    webp_chunk(b"RIFF", &[b"WEBP", chunks].concat())
}

pub fn lossless_webp(size: PictureSize, rgb: &[u8], orientation: Option<u8>) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = image_webp::WebPEncoder::new(&mut file);
    if let Some(code) = orientation {
        encoder.set_exif_metadata(exif(code));
    }
    let colours = image_webp::ColorType::Rgb8;
    let encoded = encoder.encode(rgb, size.width as u32, size.height as u32, colours);
    encoded.unwrap();
    file
}

/// A flat picture. Zeros are a valid stream of arithmetic codes, if there are enough of them.
pub fn lossy_webp(size: PictureSize) -> Vec<u8> {
    let partition = vec![0; 64 + 16 * size.width.div_ceil(16) * size.height.div_ceil(16)];
    let tag = ((partition.len() as u32) << 5 | 0x10).to_le_bytes();
    let [width, height] = [size.width, size.height].map(|side| (side as u16).to_le_bytes());
    let frame = [
        &tag[..3],
        b"\x9d\x01\x2a",
        &width,
        &height,
        &partition,
        &partition,
    ];
    webp_of_chunks(&webp_chunk(b"VP8 ", &frame.concat()))
}

/// One black pixel, whose block names the last of `groups` groups of prefix codes.
pub fn webp_with_code_groups(groups: usize) -> Vec<u8> {
    // Each field is a value and its number of bits.
    let lone_symbol = |symbol: usize| [(0b101, 3), (symbol, 8)];
    let mut fields = vec![(0x2f, 8), (0, 32), (0b100, 3), (0, 4)];
    let last = groups - 1;
    fields.extend([last & 0xff, last >> 8, 0, 0, 0].map(lone_symbol).concat());
    fields.extend(lone_symbol(0).repeat(5 * groups));
    let bits = |(value, len): (usize, usize)| (0..len).map(move |nth| (value >> nth & 1) as u8);
    let bits: Vec<u8> = fields.into_iter().flat_map(bits).collect();
    let byte = |bits: &[u8]| bits.iter().rfold(0, |byte, bit| byte << 1 | bit);
    let frame: Vec<u8> = bits.chunks(8).map(byte).collect();
    webp_of_chunks(&webp_chunk(b"VP8L", &frame))
}

/// A file for each path through the decoders.
pub fn every_kind(size: PictureSize) -> Vec<(String, Vec<u8>)> {
    let rgb = gradient(size);
    let pixels = size.height * size.width;
    let deep = png_with(size, &noise(8 * pixels), |info| {
        info.color_type = png::ColorType::Rgba;
        info.bit_depth = png::BitDepth::Sixteen;
    });
    let others = [
        (
            "grey JPEG",
            jpeg(size, &noise(pixels), ColorType::Luma, |_| {}),
        ),
        ("turned PNG", png(size, &rgb, 6)),
        ("16-bit PNG", deep),
        ("interlaced PNG", interlaced_png(size, &rgb)),
        ("lossless WebP", lossless_webp(size, &rgb, Some(7))),
        ("lossy WebP", lossy_webp(size)),
    ];
    let mut files = colour_jpegs(size);
    files.extend(others.map(|(name, file)| (name.to_owned(), file)));
    files
}
