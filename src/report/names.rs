//! Kernels' names, as a person would write them.

use std::collections::HashMap;

use cpp_demangle::Symbol;
use ulms_core::roles::role_of;

use crate::simulate::Work;

/// Substitutions let a name grow exponentially as it is expanded, so the result has a limit.
const LONGEST_SHOWN: usize = 1024;

/// Mangled, since a page shows few of them.
#[derive(Default)]
pub struct Names(HashMap<u64, Box<str>>);

impl Names {
    pub fn insert(&mut self, kernel: u64, mangled: &str) {
        self.0.insert(kernel, mangled.into());
    }

    /// What it does, if its name tells.
    pub fn role(&self, work: Work) -> Option<&'static str> {
        match work {
            Work::Kernel(id) => role_of(self.0.get(&id)?),
            Work::Copy | Work::Fill => None,
        }
    }

    pub fn of(&self, work: Work) -> String {
        match work {
            Work::Kernel(id) => match self.0.get(&id) {
                Some(mangled) => demangle(mangled),
                None => format!("(kernel {id})"),
            },
            Work::Copy => "(copy)".into(),
            Work::Fill => "(fill)".into(),
        }
    }
}

fn demangle(name: &str) -> String {
    if !name.starts_with("_Z") {
        return name.to_owned();
    }
    let mut text = heapless::String::<LONGEST_SHOWN>::new();
    match Symbol::new(name).map(|symbol| symbol.structured_demangle(&mut text, &Default::default()))
    {
        Ok(Ok(())) => text.as_str().to_owned(),
        _ => outline(name).unwrap_or_else(|| name.to_owned()),
    }
}

/// Traces cut long names short, and no demangler reads those. This gives the function's own name,
/// and then the names that remain of its template arguments or parameters.
fn outline(mangled: &str) -> Option<String> {
    let (mut text, mut is_open) = (String::new(), false);
    for (codes, identifier) in identifiers(mangled)? {
        // The parts of a qualified name follow each other directly, or with `L` for `static`.
        if !text.is_empty() && !matches!(codes, "" | "L") {
            text += match (
                std::mem::replace(&mut is_open, true),
                codes.starts_with('I'),
            ) {
                (true, _) => ", ",
                (false, true) => "<",
                (false, false) => "(",
            };
        }
        let is_anonymous = ["_GLOBAL__N", "_INTERNAL_"]
            .iter()
            .any(|prefix| identifier.starts_with(prefix));
        if !is_anonymous {
            if !text.is_empty() && !text.ends_with([' ', '<', '(']) {
                text += "::";
            }
            text += identifier;
        }
    }
    (!text.is_empty()).then(|| text + "…")
}

/// Each identifier, which follows its length, with the codes between it and the one before.
fn identifiers(mangled: &str) -> Option<Vec<(&str, &str)>> {
    let (mut found, mut codes, mut rest) = (Vec::new(), mangled, mangled);
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let (before, digits) = rest.split_at(start);
        rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
        let length = digits[..digits.len() - rest.len()].parse().ok()?;
        // Literals such as `Li4E` or `L4Mode2E`, and substitutions such as `S0_`, have digits too.
        let is_literal = rest.strip_prefix('E').is_some_and(|after| {
            let is_word = length > 2 && after.starts_with(char::is_lowercase);
            before.bytes().nth_back(1) == Some(b'L') || !is_word
        });
        if is_literal || (rest.starts_with('_') && before.ends_with(['S', 'T', 'E'])) {
            continue;
        }
        let (identifier, tail) = rest.split_at_checked(length).unwrap_or((rest, ""));
        if !identifier.is_empty() {
            found.push((&codes[..codes.len() - digits.len()], identifier));
        }
        (codes, rest) = (tail, tail);
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_cut_and_plain_names() {
        assert_eq!(
            demangle("_ZN2at6native4fillIfEEvPT_"),
            "void at::native::fill<float>(float*)"
        );
        assert_eq!(
            demangle("_ZN2at6native11elementwiseILi4EZNS0_11gelu_kernelERNS_18TensorIter"),
            "at::native::elementwise<gelu_kernel, TensorIter…"
        );
        assert_eq!(
            demangle("_ZN2at16_GLOBAL__N__1234L5applyEPfNS_4cuda6Tenso"),
            "at::apply(cuda::Tenso…"
        );
        assert_eq!(
            demangle("_Z4copyIL4Mode2EEvN5Eigen3Ma"),
            "copy<Mode, Eigen::Ma…"
        );
        for plain in ["sm90_gemm_128x64", "f", "_Z"] {
            assert_eq!(demangle(plain), plain);
        }
    }
}
