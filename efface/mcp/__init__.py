"""The MCP server: an agent's memory, confined to the scopes that it is started with."""
