//! PTX: text in which a variable reads `.visible .global .align 8 .b8 name[16] = {...};`.

use std::iter::Peekable;

use crate::{Error, Variable};

const UNBALANCED: Error = Error::Malformed("pair of PTX brackets");

pub fn variables(text: &[u8]) -> Result<Vec<Variable<'_>>, Error> {
    let mut tokens = Tokens { rest: text }.peekable();
    if tokens.next() != Some(b".version") {
        return Err(Error::UnknownFormat);
    }
    let mut variables = Vec::new();
    let mut previous: &[u8] = b"";
    let mut depth = 0_usize;
    while let Some(token) = tokens.next() {
        match token {
            b"{" | b"(" => depth += 1,
            b"}" | b")" => depth = depth.checked_sub(1).ok_or(UNBALANCED)?,
            b".global" if depth == 0 && previous != b".extern" => {
                read_declaration(&mut tokens, &mut variables)
                    .ok_or(Error::Malformed("PTX variable"))?;
            }
            // At the start of a statement (a number ends a `.loc` line), it declares a variable.
            // Elsewhere, `.global` is part of an instruction or of a parameter.
            b".global"
                if matches!(previous, b"{" | b"}" | b";" | b":") || number(previous).is_some() =>
            {
                return Err(Error::UnreachableVariable);
            }
            _ => {}
        }
        previous = token;
    }
    if depth > 0 {
        return Err(UNBALANCED);
    }
    Ok(variables)
}

pub fn uses_heap(text: &[u8]) -> bool {
    Tokens { rest: text }.any(crate::is_allocator)
}

pub fn has_address(text: &[u8], is_address: impl Fn(u32) -> bool) -> bool {
    // A structure's initial value is a list of bytes, with no zeros at its end.
    let mut last_bytes = 0;
    Tokens { rest: text }.any(|token| {
        let values = match (literal(token), token) {
            (Some(value), _) => {
                last_bytes = last_bytes >> 8 | value << 56;
                [value, last_bytes]
            }
            (None, b",") => return false,
            (None, b"}") => [0, std::mem::take(&mut last_bytes) >> 16],
            (None, _) => {
                last_bytes = 0;
                return false;
            }
        };
        let mut upper_halves = values.into_iter().map(|value| (value >> 32) as u32);
        upper_halves.any(|half| half != 0 && is_address(half))
    })
}

fn literal(token: &[u8]) -> Option<u64> {
    match token.strip_suffix(b"U").unwrap_or(token) {
        [b'0', b'x' | b'X', digits @ ..] => {
            u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
        }
        digits => number(digits),
    }
}

/// Reads what follows `.global`, up to and including the semicolon.
fn read_declaration<'a>(
    tokens: &mut Peekable<Tokens<'a>>,
    variables: &mut Vec<Variable<'a>>,
) -> Option<()> {
    let mut element_bytes = 1_u64;
    while let Some(directive) = tokens.next_if(|token| token.starts_with(b".")) {
        match directive {
            b".align" => drop(tokens.next()?),
            b".attribute" => skip_group(tokens)?,
            b".texref" | b".samplerref" | b".surfref" => element_bytes = 0,
            b".f16x2" => element_bytes = element_bytes.saturating_mul(4),
            [_, b'v', lanes @ ..] => element_bytes = element_bytes.saturating_mul(number(lanes)?),
            [_, b'b' | b's' | b'u' | b'f', bits @ ..] => {
                element_bytes = element_bytes.saturating_mul(number(bits)? / 8);
            }
            _ => return None,
        }
    }
    loop {
        let name = tokens
            .next()
            .filter(|name| name.iter().copied().all(is_word_byte))?;
        let mut bytes = element_bytes;
        while tokens.next_if_eq(&&b"["[..]).is_some() {
            // A length that is left out, or is not a decimal number, may be large enough.
            let length = tokens.next_if(|token| token != b"]").and_then(number);
            bytes = bytes.saturating_mul(length.unwrap_or(u64::MAX));
            tokens.next().filter(|token| token == b"]")?;
        }
        variables.push(Variable { name, bytes });
        if tokens.next_if_eq(&&b"="[..]).is_some() {
            while !matches!(*tokens.peek()?, b"," | b";") {
                skip_group(tokens)?;
            }
        }
        match tokens.next()? {
            b"," => {}
            b";" => return Some(()),
            _ => return None,
        }
    }
}

/// Skips one token or, if it opens a bracket, all up to the one that closes it.
fn skip_group(tokens: &mut Peekable<Tokens<'_>>) -> Option<()> {
    let mut depth = 0_usize;
    loop {
        match tokens.next()? {
            b"{" | b"(" => depth += 1,
            b"}" | b")" => depth = depth.checked_sub(1)?,
            _ => {}
        }
        if depth == 0 {
            return Some(());
        }
    }
}

fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%')
}

/// Words, directives (with their dot), strings and single marks, without spaces and comments.
struct Tokens<'a> {
    rest: &'a [u8],
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            let (length, is_comment) = match self.rest {
                [] | [0, ..] => return None,
                [b'/', b'/', tail @ ..] => (2 + through(tail, b"\n"), true),
                [b'/', b'*', tail @ ..] => (2 + through(tail, b"*/"), true),
                [b'"', tail @ ..] => (1 + through_string(tail), false),
                [first, tail @ ..] if *first == b'.' || is_word_byte(*first) => (
                    1 + tail.iter().take_while(|&&byte| is_word_byte(byte)).count(),
                    false,
                ),
                _ => (1, false),
            };
            let token = self.rest.split_off(..length)?;
            if !is_comment {
                return Some(token);
            }
        }
    }
}

/// The length of `text` up to and including the first `end`, or all of it.
fn through<const N: usize>(text: &[u8], end: &[u8; N]) -> usize {
    let found = text.windows(N).position(|window| window == end);
    found.map_or(text.len(), |start| start + N)
}

/// The length of `text` up to and including the first quote that no backslash escapes.
fn through_string(text: &[u8]) -> usize {
    let mut escaped = false;
    let quote = text.iter().position(|&byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    });
    quote.map_or(text.len(), |quote| quote + 1)
}
