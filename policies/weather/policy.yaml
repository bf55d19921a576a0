tools:
  get_weather:
    scopes: [weather:read]
    read_only: true
    rate_limit: 60/minute
    timeout: 5s
    aliases: [weather, query_weather]   # names that models often use instead
    coerce: true                        # "days": "3" becomes 3
    plain_text: [city]                  # any script, but no markup or shell metacharacters
