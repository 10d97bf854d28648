// The TypeScript SDK's client surveys server-everything: node survey.mjs COMMAND...
// If the server has genswap_reload, it is surveyed before and after a swap.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import * as types from "@modelcontextprotocol/sdk/types.js";

const [command, ...args] = process.argv.slice(2);
const capabilities = { roots: {}, sampling: {}, elicitation: {} };
const client = new Client({ name: "survey", version: "1" }, { capabilities });
client.setRequestHandler(types.ListRootsRequestSchema, () => ({ roots: [{ uri: "file:///project" }] }));
client.setRequestHandler(types.ElicitRequestSchema, () => ({ action: "accept", content: { name: "Ada" } }));
client.setRequestHandler(types.CreateMessageRequestSchema, () => ({
  role: "assistant",
  model: "none",
  content: { type: "text", text: "sampled" },
}));
await client.connect(new StdioClientTransport({ command, args }));

async function survey() {
  const call = (name, args = {}, options) => client.callTool({ name, arguments: args }, undefined, options);
  const { resources } = await client.listResources();
  let progressed = false;
  const onprogress = () => (progressed = true);
  return {
    server: [client.getServerVersion(), client.getInstructions()],
    tools: (await client.listTools()).tools.filter((tool) => !tool.name.startsWith("genswap_")),
    prompts: await client.listPrompts(),
    templates: await client.listResourceTemplates(),
    resources,
    resource: await client.readResource({ uri: resources[0].uri }),
    prompt: await client.getPrompt({ name: "simple-prompt" }),
    results: [
      await call("echo", { message: "é" }),
      await call("get-sum", { a: 1, b: "wrong" }),
      await call("get-tiny-image"),
      await call("get-structured-content", { location: "Chicago" }),
      await call("trigger-long-running-operation", { duration: 0.6, steps: 3 }, { onprogress }),
      await call("trigger-elicitation-request"),
      await call("trigger-sampling-request", { prompt: "hi" }),
      await call("get-roots-list"),
    ],
    progressed,
  };
}

const surveys = [await survey()];
if ((await client.listTools()).tools.some((tool) => tool.name === "genswap_reload")) {
  const reload = await client.callTool({ name: "genswap_reload", arguments: {} });
  if (reload.structuredContent.started.length !== 1) throw new Error("nothing was swapped");
  surveys.push(await survey());
}
console.log(JSON.stringify(surveys));
await client.close();
