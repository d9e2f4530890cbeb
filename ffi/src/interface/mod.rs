//! Writes the C header and the LLVM module from the table of exports, and checks the committed
//! ones. `UPDATE_INTERFACE=1 cargo test -p ulms-ffi` rewrites them.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::{env, fs};

use cuda_sys_shim::opencl::{cl_context, cl_mem};
use ulms_hpvm_runtime::cpu::Routine;
use ulms_hpvm_runtime::stream::{Buffer, Setup};
use ulms_hpvm_runtime::timers::{CATEGORY_NAMES, Timer, TimerId, TimerSet};

use crate::exports::functions;
use crate::types::{Flag, Target};

pub(crate) struct Function {
    pub(crate) name: &'static str,
    pub(crate) comment: &'static [&'static str],
    pub(crate) arguments: &'static [(&'static str, Spelling)],
    pub(crate) result: Spelling,
}

pub(crate) struct Spelling {
    /// A declaration, with `$` for the name.
    c: &'static str,
    /// LLVM 9's, with typed pointers. The compiler's passes copy these.
    llvm: &'static str,
}

pub(crate) trait Spelled {
    const SPELLING: Spelling;
}

macro_rules! spellings {
    ($($type:ty => $c:literal, $llvm:literal;)*) => {
        $(impl Spelled for $type {
            const SPELLING: Spelling = Spelling { c: $c, llvm: $llvm };
        })*
    };
}

spellings! {
    () => "void $", "void";
    c_int => "int $", "i32";
    u32 => "unsigned $", "i32";
    u64 => "uint64_t $", "i64";
    usize => "size_t $", "i64";
    f64 => "double $", "double";
    Flag => "bool $", "i1";
    Target => "int $", "i32";
    TimerId => "enum hpvm_TimerID $", "i32";
    *mut c_void => "void *$", "i8*";
    *mut *mut c_void => "void **$", "i8**";
    *const c_char => "const char *$", "i8*";
    *mut c_char => "char *$", "i8*";
    *const usize => "const size_t *$", "i64*";
    *const Buffer => "void *$", "i8*";
    cl_context => "void *$", "i8*";
    cl_mem => "void *$", "i8*";
    *mut Timer => "struct hpvm_Timer *$", "i8*";
    *mut TimerSet => "struct hpvm_TimerSet *$", "i8*";
    Option<Routine> => "void *(*$)(void *)", "i8* (i8*)*";
    Option<Setup> => "void (*$)(void *, void *)", "void (i8*, i8*)*";
}

impl Function {
    fn list(&self, spell: impl Fn(&str, &Spelling) -> String) -> String {
        let arguments = self.arguments.iter();
        let spelled = arguments.map(|(name, spelling)| spell(name.trim_matches('_'), spelling));
        spelled.collect::<Vec<_>>().join(", ")
    }

    fn declaration(&self) -> String {
        let list = self.list(|name, spelling| spelling.c.replace('$', name));
        let list = if list.is_empty() { "void" } else { &list };
        let call = format!("{}({list})", self.name);
        let (comment, declaration) = (self.comment.join("\n  "), self.result.c.replace('$', &call));
        format!("/*{comment} */\n{declaration};\n\n")
    }

    fn name_constant(&self) -> (String, String) {
        let array = format!("[{} x i8]", self.name.len() + 1);
        let global = format!("@ulms.name.{}", self.name);
        (
            format!("{global} = private constant {array} c\"{}\\00\"", self.name),
            format!("i8* getelementptr ({array}, {array}* {global}, i64 0, i64 0)"),
        )
    }

    /// Looks its target up on first use, so it works even in the program's own constructors.
    fn forwarder(&self) -> String {
        let (name, result) = (self.name, self.result.llvm);
        let (constant, text) = self.name_constant();
        let types = self.list(|_, spelling| spelling.llvm.into());
        let arguments = self.list(|name, spelling| format!("{} %{name}", spelling.llvm));
        let (assign, returned) = match result {
            "void" => ("", ""),
            _ => ("%.result = ", " %.result"),
        };
        format!(
            "
{constant}
@ulms.slot.{name} = private global i8* null
define {result} @{name}({arguments}) {{
  %.address = call i8* @ulms.address(i8** @ulms.slot.{name}, {text})
  %.target = bitcast i8* %.address to {result} ({types})*
  {assign}tail call {result} %.target({arguments})
  ret {result}{returned}
}}
"
        )
    }
}

fn header() -> String {
    let names = CATEGORY_NAMES.iter().chain(&["Last"]);
    let categories: String = names
        .map(|name| {
            format!(
                "  hpvm_TimerID_{},\n",
                name.to_uppercase().replace(' ', "_")
            )
        })
        .collect();
    let declarations: String = functions().iter().map(Function::declaration).collect();
    include_str!("header.h.in")
        .replace("@CATEGORIES@\n", &categories)
        .replace("@FUNCTIONS@\n", &declarations)
}

fn module() -> String {
    let forwarders: String = functions().iter().map(Function::forwarder).collect();
    include_str!("module.ll.in").to_owned() + &forwarders
}

#[test]
fn the_committed_header_and_module_match_the_exports() {
    for (file, generated) in [("hpvm-rt.h", header()), ("hpvm-rt.ll", module())] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("include")
            .join(file);
        if env::var_os("UPDATE_INTERFACE").is_some() {
            fs::write(&path, &generated).unwrap();
        }
        assert!(
            fs::read_to_string(&path).unwrap() == generated,
            "{file} is out of date: run this test with UPDATE_INTERFACE=1"
        );
    }
}
