//! Enough of C's lexical rules to find the declarations in a kernel source.

use std::iter;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// An identifier, a keyword or a number.
    Word,
    Comment,
    /// The `#` that opens a preprocessor line, or a token of that line.
    Directive,
    /// A literal in quotes, or one byte of punctuation.
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub(super) kind: Kind,
    pub(super) start: usize,
    pub(super) text: &'a [u8],
}

/// Any bytes are accepted: the driver is the judge of the source.
pub(super) fn tokens(source: &[u8]) -> impl Iterator<Item = Token<'_>> {
    let (mut next, mut in_directive) = (0, false);
    iter::from_fn(move || {
        loop {
            let (start, rest) = (next, &source[next..]);
            let (kind, length) = first(rest)?;
            next += length;
            in_directive = rest[0] == b'#' || in_directive && !is_line_end(rest[0]);
            let kind = match kind {
                None => continue,
                Some(Kind::Word | Kind::Other) if in_directive => Kind::Directive,
                Some(kind) => kind,
            };
            let text = &rest[..length];
            return Some(Token { kind, start, text });
        }
    })
}

pub(super) fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

/// The kind and the length of what `text` starts with. Space has no kind.
fn first(text: &[u8]) -> Option<(Option<Kind>, usize)> {
    let is_word = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
    Some(match text {
        [] => return None,
        [b'/', b'*', rest @ ..] => {
            let end = rest.windows(2).position(|pair| pair == b"*/");
            (Some(Kind::Comment), end.map_or(text.len(), |at| at + 4))
        }
        [b'/', b'/', ..] => (Some(Kind::Comment), length_within_line(text, None)),
        [quote @ (b'"' | b'\''), ..] => (Some(Kind::Other), length_within_line(text, Some(*quote))),
        [b'\\', ..] => (None, escape_length(text)),
        [byte, ..] if is_word(&byte) => (Some(Kind::Word), text.iter().take_while(is_word).count()),
        [byte, ..] => (byte.is_ascii_graphic().then_some(Kind::Other), 1),
    })
}

/// Up to and with `closer`, or else up to the first line end that is not escaped.
fn length_within_line(text: &[u8], closer: Option<u8>) -> usize {
    let mut length = 1;
    loop {
        match text.get(length).copied() {
            Some(b'\\') => length += escape_length(&text[length..]),
            Some(byte) if Some(byte) == closer => return length + 1,
            Some(byte) if !is_line_end(byte) => length += 1,
            _ => return length,
        }
    }
}

fn escape_length(text: &[u8]) -> usize {
    match text {
        [b'\\', b'\r', b'\n', ..] => 3,
        _ => text.len().min(2),
    }
}
