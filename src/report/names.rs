//! Kernels' names, as a person would write them.

use std::collections::HashMap;

use cpp_demangle::Symbol;

use crate::simulate::Work;

/// Substitutions let a name grow exponentially as it is expanded, so the result has a limit.
const LONGEST_SHOWN: usize = 1024;

#[derive(Default)]
pub struct Names(HashMap<u64, String>);

impl Names {
    pub fn insert(&mut self, kernel: u64, mangled: &str) {
        self.0.insert(kernel, demangle(mangled));
    }

    pub fn of(&self, work: Work) -> &str {
        match work {
            Work::Kernel(id) => self.0.get(&id).map_or("(unnamed kernel)", String::as_str),
            Work::Copy => "(copy)",
            Work::Fill => "(fill)",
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
        _ => identifiers(name).unwrap_or_else(|| name.to_owned()),
    }
}

/// Traces cut long names short, and no demangler reads those. Their identifiers are still
/// there, each after its length.
fn identifiers(mangled: &str) -> Option<String> {
    let (mut found, mut rest) = (Vec::new(), mangled);
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let after = rest[start..].trim_start_matches(|c: char| c.is_ascii_digit());
        let length = rest[start..rest.len() - after.len()].parse().ok()?;
        // Literals such as `Li4E` and substitutions such as `S0_` have digits too.
        let is_literal = rest[..start].bytes().nth_back(1) == Some(b'L') && after.starts_with('E');
        if is_literal || (after.starts_with('_') && rest[..start].ends_with(['S', 'T', 'E'])) {
            rest = after;
            continue;
        }
        let (identifier, tail) = after.split_at_checked(length).unwrap_or((after, ""));
        if !identifier.is_empty() && !identifier.starts_with("_GLOBAL__N") {
            found.push(identifier);
        }
        rest = tail;
    }
    (!found.is_empty()).then(|| found.join(" ") + " …")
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
            "at native elementwise gelu_kernel TensorIter …"
        );
        for plain in ["sm90_gemm_128x64", "f", "_Z"] {
            assert_eq!(demangle(plain), plain);
        }
    }
}
