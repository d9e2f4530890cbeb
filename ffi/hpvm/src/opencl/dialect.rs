//! Mending what HPVM's C back end writes and today's OpenCL compilers refuse.
//!
//! The back end uses words that it never defines, and declares every function that a kernel calls,
//! built-ins too. Both are overwritten in place, so each line and column of a build log is the file's.

use std::collections::HashSet;
use std::ops::Range;

use super::tokens::{Kind, Token, is_line_end, tokens};

/// The back end's words, and what they mean in OpenCL C. No meaning is longer than its word.
const WORDS: [(&[u8], &[u8]); 5] = [
    (b"__forceinline", b"inline"),
    (b"__noreturn", b""),
    (b"__ATTRIBUTE_WEAK__", b""),
    (b"__EXTERNAL_WEAK__", b""),
    (b"__HIDDEN__", b""),
];
/// The back end puts this comment between each function's return type and its name.
const MARK: &[u8] = b"/* Processing Function:";
/// A declaration that starts with one of these is not of a built-in.
const OWN_SPECIFIERS: [&[u8]; 4] = [b"__kernel", b"kernel", b"static", b"typedef"];

/// Returns `source` with the back end's faults mended, or `None` if it has none.
pub(super) fn mended(source: &[u8]) -> Option<Vec<u8>> {
    let outline = Outline::of(source);
    let mut mended = source.to_vec();
    // Drivers differ in their built-ins, so no list would do. What the source does not define can
    // only be the driver's.
    for (name, range, replacement) in outline.suspects {
        if !outline.defined.contains(name) {
            let mut replacement = replacement.iter().copied();
            for byte in mended[range].iter_mut().filter(|byte| !is_line_end(**byte)) {
                *byte = replacement.next().unwrap_or(b' ');
            }
        }
    }
    (mended != source).then_some(mended)
}

#[derive(Default)]
struct Outline<'a> {
    /// The source's functions with a body, and its macros.
    defined: HashSet<&'a [u8]>,
    /// A name, and unless that is defined, the bytes to overwrite and what with.
    suspects: Vec<(&'a [u8], Range<usize>, &'static [u8])>,
}

impl<'a> Outline<'a> {
    fn of(source: &'a [u8]) -> Self {
        let mut outline = Self::default();
        // The tokens so far of a declaration outside all braces.
        let mut head = Vec::new();
        let mut depth = 0_usize;
        let mut previous: &[u8] = b"";
        for token in tokens(source) {
            if let Some((word, meaning)) = WORDS.iter().find(|(word, _)| *word == token.text) {
                let range = token.start..token.start + word.len();
                outline.suspects.push((word, range, meaning));
            }
            match (token.kind, token.text) {
                (Kind::Comment, text) if !text.starts_with(MARK) => continue,
                (Kind::Directive, name) => {
                    if previous == b"define" {
                        outline.defined.insert(name);
                    }
                    head.clear();
                }
                (_, b"{") => {
                    outline.add_definition(&head);
                    head.clear();
                    depth += 1;
                }
                (_, b"}") => depth = depth.saturating_sub(1),
                (_, b";") => {
                    outline.add_declaration(&head, token.start + 1);
                    head.clear();
                }
                _ if depth == 0 => head.push(token),
                _ => {}
            }
            previous = token.text;
        }
        outline
    }

    /// Attributes look like names here too, which does no harm.
    fn add_definition(&mut self, head: &[Token<'a>]) {
        let names = head.windows(2).filter(|pair| pair[1].text == b"(");
        self.defined.extend(names.map(|pair| pair[0].text));
    }

    fn add_declaration(&mut self, head: &[Token<'a>], end: usize) {
        let is_marked = |three: &&[Token]| three[0].kind == Kind::Comment && three[2].text == b"(";
        let Some(name) = head.windows(3).find(is_marked).map(|three| three[1].text) else {
            return;
        };
        let is_own = head
            .iter()
            .any(|token| OWN_SPECIFIERS.contains(&token.text));
        // A name such as `_Z4sqrtf` is a symbol of the driver's library, which no header declares.
        if !is_own && !name.starts_with(b"_") {
            self.suspects.push((name, head[0].start..end, b""));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `@NAME` stands for the back end's comment, its line break and the name.
    fn spelled(source: &str) -> String {
        source.replace('@', "/* Processing Function: f: 0*/\n ")
    }

    /// What stands between `<` and `>` must become spaces, and all else stay, with any line ends.
    fn check(marked: &str) {
        for line_end in ["\n", "\r\n", "\r"] {
            let marked = spelled(marked).replace('\n', line_end);
            let parts = marked.split(['<', '>']);
            let source: String = parts.clone().collect();
            let blank = |part: &str| part.replace(|it| !matches!(it, '\r' | '\n'), " ");
            let expected: String = (parts.enumerate())
                .map(|(at, part)| {
                    if at % 2 == 1 {
                        blank(part)
                    } else {
                        part.into()
                    }
                })
                .collect();
            let mended = mended(source.as_bytes()).map(|it| String::from_utf8(it).unwrap());
            assert_eq!(mended, (expected != source).then_some(expected));
        }
    }

    #[test]
    fn built_ins_of_any_name_and_type_are_dropped() {
        check("\u{feff}<ulong@get_local_id(uint);>\n<void@barrier(uint);> // why\n");
        check("#pragma OPENCL EXTENSION all : enable\n<uint@atomic_add(__global uint*, uint);>");
        check("struct pair { int a; };\n/* Functions */\n<struct pair*@vendor_call(void);>");
        check("void f() {}\n<extern __noreturn unsigned long@trap(int, ...) __EXTERNAL_WEAK__;>");
        check("#define A \\\n  {\n<float@sin(float);><double@cos(double);>");
    }

    #[test]
    fn a_call_or_a_mention_is_no_definition() {
        check(
            "<ulong@size(uint);> void f() { for (int i = 0; i; i += size(0)) { if (size(1)) {} } }",
        );
        check("<float@sin(float);> /* float sin(float x) { */ // \\\n float sin(float x) {}");
        check("#define S(x) sin(x) {\nchar c = '{', *s = \"\\\" sin() {\"; <float@sin(float);>");
        check("<float@sin(float);> float sine(float x) { return x; } float asin(float x) {}");
    }

    #[test]
    fn the_programs_own_declarations_stay() {
        check("__kernel \nvoid@k(int);\n<float@sin(float);>\n__kernel \nvoid@k(int n) {\n}\n");
        check("float@clamp(float);\nfloat@clamp(float x) { return x; }");
        check("int@own(int);\n__attribute__((const)) int own /* ( */ (int x) { return x; }");
        check("typedef uint@l_fptr_1(int, ...);\nstatic int@a(void);\n__kernel \nvoid@b(void);");
        check("float@_Z4sqrtf(float);\nfloat elsewhere(float);");
        check("#define twice other\nint@twice(int);");
    }

    #[test]
    fn undefined_words_get_their_meaning() {
        let source = b"static __forceinline int f(void) __HIDDEN__;";
        let expected = b"static inline        int f(void)           ;";
        assert_eq!(mended(source).unwrap(), expected);
        check("#  define __forceinline\nstatic __forceinline int f(void);");
        check("/* __forceinline */ int my__forceinline; char *s = \"__forceinline\";");
    }

    #[test]
    fn a_source_may_be_cut_anywhere() {
        let source = spelled("#if A\\\r\n}} '\\'' \"\\\\\" // é\\\n\n/**/;float@sin(float);");
        for length in 0..source.len() {
            assert_eq!(mended(&source.as_bytes()[..length]), None);
        }
        assert!(mended(source.as_bytes()).is_some());
    }
}
