//! The tools of one upstream: each spec with the binding that calls it.

use std::collections::{BTreeMap, HashMap};

use serde_json::Map;

use super::backend::Binding;
use super::diagnostic::{DiagnosticSink, SpecDiagnostic, suggest_name};
use super::rest::Route;
use super::sources::{self, FetchedSpecs};
use super::spec::{Spec, ToolSpec};
use super::{BackendKind, RestAdapterSettings};
use crate::catalog::Catalog;

pub struct Toolset {
    tools: HashMap<String, BoundTool>,
    /// Every spec's name and aliases.
    names: Vec<String>,
    /// The definitions as a JSON array, in the order of the specs.
    pub list: String,
}

pub struct BoundTool {
    pub spec: ToolSpec,
    pub binding: Binding,
}

/// The valid parts of the specs.
#[derive(Default)]
struct ParsedSpecs {
    tools: Vec<ToolSpec>,
    names: Vec<String>,
    is_incomplete: bool,
}

impl Toolset {
    /// Returns `None` if there is no diagnostic but a spec URL is not fetched yet.
    pub fn load(settings: &RestAdapterSettings, fetched: &FetchedSpecs) -> Result<Option<Self>, Vec<SpecDiagnostic>> {
        let mut diagnostics = Vec::new();
        let mut report = DiagnosticSink::new(&mut diagnostics);
        let parsed_specs = read_specs(settings, fetched, &mut report.at_key("specs"));
        let bindings = bind_tools(settings, &parsed_specs, &mut report.at_key("routes"));
        if !diagnostics.is_empty() {
            return Err(diagnostics);
        }
        let ParsedSpecs { tools, names, is_incomplete } = parsed_specs;
        if is_incomplete {
            return Ok(None);
        }
        let definitions: Vec<_> = tools.iter().map(|tool| tool.listed.definition.root().raw_json()).collect();
        let list = format!("[{}]", definitions.join(","));
        let mut bound_tools = HashMap::new();
        for (spec, binding) in tools.into_iter().zip(bindings) {
            let Some(binding) = binding else { return Ok(None) };
            bound_tools.insert(spec.name.clone(), BoundTool { spec, binding });
        }
        Ok(Some(Self { tools: bound_tools, names, list }))
    }

    pub fn get(&self, name: &str) -> Option<&BoundTool> {
        self.tools.get(name)
    }

    pub fn has_alias(&self, name: &str) -> bool {
        self.names.iter().any(|known_name| known_name == name)
    }

    pub fn catalog(&self) -> Catalog {
        self.tools.iter().map(|(name, tool)| (name.clone(), tool.spec.listed.clone())).collect()
    }
}

fn read_specs(settings: &RestAdapterSettings, fetched: &FetchedSpecs, report: &mut DiagnosticSink<'_>) -> ParsedSpecs {
    if settings.specs.is_empty() {
        report.add("this upstream has no specs", "list the files, directories or URLs that describe its tools");
    }
    let mut parsed_specs = ParsedSpecs { is_incomplete: settings.specs.is_empty(), ..ParsedSpecs::default() };
    let mut origins = HashMap::new();
    for (index, source) in settings.specs.iter().enumerate() {
        let mut report = report.at_key(index);
        for text in sources::read_source(source, fetched, &mut report) {
            let Some(text) = text else {
                parsed_specs.is_incomplete = true;
                continue;
            };
            let mut report = report.with_subject(&text.origin);
            let spec = Spec::parse(text.bytes, &mut report);
            parsed_specs.is_incomplete |= spec.is_incomplete;
            parsed_specs.names.extend(spec.names);
            for tool in spec.tools {
                match origins.insert(tool.name.clone(), text.origin.clone()) {
                    None => parsed_specs.tools.push(tool),
                    Some(other) => report.add(
                        format!("the tool `{}` is already described in {other}", tool.name),
                        "keep one description of each tool; remove the old version of a spec from the list or directory",
                    ),
                }
            }
        }
    }
    parsed_specs
}

/// Returns one entry for each tool, in order. An entry is `None` only if a diagnostic was reported.
fn bind_tools(
    settings: &RestAdapterSettings,
    parsed_specs: &ParsedSpecs,
    report: &mut DiagnosticSink<'_>,
) -> Vec<Option<Binding>> {
    let tools = parsed_specs.tools.iter();
    let raw = match &settings.dialect {
        BackendKind::Invoke => return tools.map(|_| Some(Binding::Invoke)).collect(),
        BackendKind::Call => return tools.map(|_| Some(Binding::Call)).collect(),
        BackendKind::Rest(routes) => routes,
    };
    if !raw.is_object() && !raw.is_null() {
        report.add("`routes` is not a mapping", "write each tool's name as a key, with its route below");
        return Vec::new();
    }
    let mut routes = BTreeMap::new();
    for (name, route) in raw.as_object().unwrap_or(&Map::new()) {
        let mut report = report.at_key(name);
        let tool = tools.clone().find(|tool| tool.name == *name);
        if tool.is_none() && !parsed_specs.is_incomplete {
            let help = suggest_name(name, tools.clone().map(|tool| tool.name.as_str()));
            report.add(format!("no spec describes a tool `{name}`"), help);
        }
        routes.insert(name.clone(), Route::compile(route, tool, &settings.remote, &mut report));
    }
    let take_binding = |ToolSpec { name, .. }: &ToolSpec| match routes.remove(name) {
        Some(route) => route.map(|route| Binding::Route(Box::new(route))),
        None => report.reject(
            format!("the tool `{name}` has no route"),
            format!("add `{name}: {{request: POST /its/path}}` under `routes`, or take the tool out of its spec"),
        ),
    };
    tools.map(take_binding).collect()
}
