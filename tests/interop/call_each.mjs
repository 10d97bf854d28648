// The TypeScript SDK's client calls every tool that is listed: node call_each.mjs COMMAND...
// It throws if it cannot compile an outputSchema, or if a result does not fit one.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [command, ...args] = process.argv.slice(2);
const client = new Client({ name: "call-each", version: "1" });
await client.connect(new StdioClientTransport({ command, args }));
const seen = {};
for (const tool of (await client.listTools()).tools) {
  seen[tool.name] = { tool, result: await client.callTool({ name: tool.name, arguments: {} }) };
}
console.log(JSON.stringify(seen));
await client.close();
