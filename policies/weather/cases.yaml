# callward test -c callward.yaml cases.yaml
cases:
  - name: a city in Chinese
    scopes: [weather:read]
    tool: get_weather
    arguments: {city: 北京, unit: celsius}
    expect: allowed

  - name: an alias, and a number sent as text
    scopes: [weather:read]
    tool: query_weather
    arguments: {city: Paris, days: "3"}
    expect: allowed

  - name: no scope
    tool: get_weather
    arguments: {city: Paris}
    expect: insufficient_scope

  - name: a unit that the spec does not list
    scopes: [weather:read]
    tool: get_weather
    arguments: {city: Paris, unit: kelvin}
    expect: schema_validation_failed

  - name: markup in the city
    scopes: [weather:read]
    tool: get_weather
    arguments: {city: "<b>Paris</b>"}
    expect: schema_validation_failed

  - name: a misspelt tool
    scopes: [weather:read]
    tool: get_wether
    arguments: {city: Paris}
    expect: tool_id_typo
