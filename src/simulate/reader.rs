//! Reads a trace file one record at a time.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use ulms_core::trace::{ParseError, Record, check_header};

/// A launch's arguments are at most 32 KiB, which is about 70 KB as text.
const LONGEST_LINE: usize = 1 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Visits each record. A trace that was cut short is read up to the cut, whose line is returned.
pub fn read(
    file: impl Read,
    mut visit: impl FnMut(Record<'_>) -> Result<()>,
) -> Result<Option<u64>> {
    let mut file = BufReader::with_capacity(1 << 16, file);
    let is_gzip = file.fill_buf()?.starts_with(&GZIP_MAGIC);
    let bytes: Box<dyn Read + '_> = if is_gzip {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    let mut text = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes));

    let (mut bytes, mut addresses, mut has_header) = (Vec::new(), Vec::new(), false);
    let mut cut = None;
    for number in 1u64.. {
        let at_line = || format!("line {number}");
        bytes.clear();
        let is_whole = match read_line(&mut text, &mut bytes) {
            Ok(false) if bytes.is_empty() => break,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                cut = Some(number);
                break;
            }
            result => result.with_context(at_line)?,
        };
        let line = String::from_utf8_lossy(&bytes);
        if !has_header {
            if !line.trim().is_empty() {
                check_header(&line).with_context(at_line)?;
                has_header = true;
            }
            continue;
        }
        ensure!(
            bytes.len() < LONGEST_LINE,
            "line {number} is longer than 1 MiB"
        );
        let record = match Record::parse(&line, &mut addresses) {
            Err(_) if !is_whole => return Ok(Some(number)),
            record => record.with_context(at_line)?,
        };
        record.map_or(Ok(()), &mut visit).with_context(at_line)?;
    }
    ensure!(has_header, ParseError::NotATrace);
    Ok(cut)
}

/// Reads up to the next LF, CRLF or CR, or a little past the longest line. True if it found one.
fn read_line(text: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    while line.len() < LONGEST_LINE {
        let buffer = text.fill_buf()?;
        let end = memchr::memchr2(b'\n', b'\r', buffer);
        let length = end.unwrap_or(buffer.len());
        line.extend_from_slice(&buffer[..length]);
        let line_end = buffer.get(length).copied();
        text.consume(length + usize::from(line_end.is_some()));
        if line_end == Some(b'\r') && text.fill_buf()?.starts_with(b"\n") {
            text.consume(1);
        }
        if line_end.is_some() || length == 0 {
            return Ok(line_end.is_some());
        }
    }
    Ok(false)
}
