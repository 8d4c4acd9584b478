//! How a policy describes itself, and reads what the admin set.

use crate::Span;
use crate::guest::wit::base::{self, Parameter, Setting, Value};

/// A policy's name, version and parameters.
///
/// ```
/// # use hotberth_sdk::{Description, Span};
/// Description::new("leases", "1.0.0", "Jobs take turns")
///     .parameter("lease", Span::from_secs(900), "How long a turn lasts")
///     .choice("ties", &["oldest", "newest"], "Who goes first among equals");
/// ```
#[derive(Clone, Debug)]
pub struct Description(pub(crate) base::Description);

impl Description {
    /// A description with no parameters yet.
    pub fn new(name: &str, version: &str, about: &str) -> Self {
        Self(base::Description {
            name: name.into(),
            version: version.into(),
            about: about.into(),
            parameters: Vec::new(),
        })
    }

    /// Declares a parameter that has the type of its default.
    pub fn parameter(self, name: &str, default: impl ParameterValue, about: &str) -> Self {
        self.declare(name, default.into_value(), &[], about)
    }

    /// Declares a parameter that is one of some words, by default the first. Read it as a `String`.
    pub fn choice(self, name: &str, choices: &[&str], about: &str) -> Self {
        let default = choices.first().copied().unwrap_or_default();
        self.declare(name, Value::Text(default.into()), choices, about)
    }

    fn declare(mut self, name: &str, default: Value, choices: &[&str], about: &str) -> Self {
        let choices = choices.iter().map(|&choice| choice.into()).collect();
        self.0.parameters.push(Parameter {
            name: name.into(),
            about: about.into(),
            default,
            choices,
        });
        self
    }
}

/// The value in force for every declared parameter.
#[derive(Clone, Debug, Default)]
pub struct Settings(pub(crate) Vec<Setting>);

impl Settings {
    /// Fails only if the policy did not declare a parameter of this name and type.
    pub fn get<T: ParameterValue>(&self, name: &str) -> Result<T, String> {
        self.0
            .iter()
            .find(|setting| setting.name == name)
            .and_then(|setting| T::from_value(&setting.value))
            .ok_or_else(|| {
                format!("the policy reads `{name}` but does not declare it with that type")
            })
    }
}

/// The types a parameter can have: `bool`, `i64`, `f64`, `String` and [`Span`].
pub trait ParameterValue: Sized {
    #[doc(hidden)]
    fn into_value(self) -> Value;
    #[doc(hidden)]
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! parameter_value {
    ($type:ty, $case:ident, $lower:expr, $lift:expr) => {
        impl ParameterValue for $type {
            fn into_value(self) -> Value {
                Value::$case($lower(self))
            }

            fn from_value(value: &Value) -> Option<Self> {
                match value {
                    Value::$case(inner) => Some($lift(inner)),
                    _ => None,
                }
            }
        }
    };
}

parameter_value!(bool, Boolean, bool::from, bool::clone);
parameter_value!(i64, Integer, i64::from, i64::clone);
parameter_value!(f64, Real, f64::from, f64::clone);
parameter_value!(String, Text, String::from, String::clone);
parameter_value!(Span, Duration, |span: Span| span.0, |&micros| Span(micros));
