// A server with all that the conformance suite asks for: node conformant.mjs stdio|http
// Over HTTP it uses the SDK's own transport on a free port of loopback, and prints its URL.
import { randomUUID } from "node:crypto";
import { setTimeout as pause } from "node:timers/promises";
import { createMcpExpressApp } from "@modelcontextprotocol/sdk/server/express.js";
import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import * as types from "@modelcontextprotocol/sdk/types.js";

const BYTES = Buffer.from("The suite does not decode these.").toString("base64");
const image = { type: "image", data: BYTES, mimeType: "image/png" };
const text = (value) => ({ type: "text", text: typeof value === "string" ? value : JSON.stringify(value) });
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "Inside." } });
const described = (name) => ({ name, description: `For the scenario of ${name}.` });
const titled = (...values) => values.map((value) => ({ const: value, title: value.toUpperCase() }));

async function elicit(call, properties, message = "Fill this in.") {
  const params = { message, requestedSchema: { type: "object", properties } };
  return [text(await call.sendRequest({ method: "elicitation/create", params }, types.ElicitResultSchema))];
}

async function thrice(call, method, paramsOf) {
  for (const step of [0, 50, 100]) {
    await call.sendNotification({ method, params: paramsOf(step) });
    await pause(50);
  }
  return [text("Done.")];
}

const tools = {
  test_simple_text: () => [text("Hello.")],
  test_image_content: () => [image],
  test_audio_content: () => [{ type: "audio", data: BYTES, mimeType: "audio/wav" }],
  test_embedded_resource: () => [embedded("test://embedded-resource")],
  test_multiple_content_types: () => [text("Three kinds."), image, embedded("test://mixed")],
  test_reconnection: () => [text("Still here.")],
  json_schema_2020_12_tool: () => [text("Valid.")],
  test_error_handling() {
    throw new Error("It fails on purpose.");
  },
  test_tool_with_logging: (call) => thrice(call, "notifications/message", (data) => ({ level: "info", data })),
  test_tool_with_progress: (call) =>
    thrice(call, "notifications/progress", (progress) => ({
      progressToken: call._meta?.progressToken,
      progress,
      total: 100,
    })),
  async test_sampling(call, { prompt }) {
    const params = { messages: [{ role: "user", content: text(prompt) }], maxTokens: 100 };
    const request = { method: "sampling/createMessage", params };
    return [text(await call.sendRequest(request, types.CreateMessageResultSchema))];
  },
  test_elicitation: (call, { message }) =>
    elicit(call, { username: { type: "string" }, email: { type: "string" } }, message),
  test_elicitation_sep1034_defaults: (call) =>
    elicit(call, {
      name: { type: "string", default: "John Doe" },
      age: { type: "integer", default: 30 },
      score: { type: "number", default: 95.5 },
      status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
      verified: { type: "boolean", default: true },
    }),
  test_elicitation_sep1330_enums: (call) =>
    elicit(call, {
      untitledSingle: { type: "string", enum: ["option1", "option2"] },
      titledSingle: { type: "string", oneOf: titled("value1", "value2") },
      legacyEnum: { type: "string", enum: ["opt1", "opt2"], enumNames: ["One", "Two"] },
      untitledMulti: { type: "array", items: { type: "string", enum: ["option1", "option2"] } },
      titledMulti: { type: "array", items: { anyOf: titled("value1", "value2") } },
    }),
};
const schemas = {
  json_schema_2020_12_tool: {
    $schema: "https://json-schema.org/draft/2020-12/schema",
    type: "object",
    $defs: { address: { type: "object" } },
    properties: { address: { $ref: "#/$defs/address" } },
    additionalProperties: false,
  },
};
const prompts = {
  test_simple_prompt: () => [text("Say something.")],
  test_prompt_with_arguments: (given) => [text(given)],
  test_prompt_with_embedded_resource: ({ resourceUri }) => [embedded(resourceUri)],
  test_prompt_with_image: () => [image, text("What is this?")],
};
const resources = ["test://static-text", "test://static-binary", "test://watched-resource"];

const handlers = {
  ListTools: () => ({
    tools: Object.keys(tools).map((name) => ({ ...described(name), inputSchema: schemas[name] ?? { type: "object" } })),
  }),
  async CallTool({ params }, call) {
    try {
      return { content: await tools[params.name](call, params.arguments) };
    } catch (error) {
      return { content: [text(error.message)], isError: true };
    }
  },
  ListPrompts: () => ({ prompts: Object.keys(prompts).map(described) }),
  GetPrompt: ({ params }) => ({
    messages: prompts[params.name](params.arguments).map((content) => ({ role: "user", content })),
  }),
  ListResources: () => ({ resources: resources.map((uri) => ({ uri, ...described(uri) })) }),
  ReadResource: ({ params: { uri } }) => ({
    contents: [
      uri.endsWith("binary") ? { uri, mimeType: "image/png", blob: BYTES } : { uri, mimeType: "text/plain", text: uri },
    ],
  }),
  Subscribe: () => ({}),
  Unsubscribe: () => ({}),
  Complete: () => ({ completion: { values: [] } }),
};

async function serve(transport) {
  const capabilities = { tools: {}, prompts: {}, resources: { subscribe: true }, logging: {}, completions: {} };
  const server = new Server({ name: "conformant", version: "1" }, { capabilities });
  for (const [name, handler] of Object.entries(handlers)) {
    server.setRequestHandler(types[`${name}RequestSchema`], handler);
  }
  await server.connect(transport);
  return transport;
}

if (process.argv[2] === "stdio") {
  await serve(new StdioServerTransport());
} else {
  const sessions = new Map();
  const open = () => {
    const transport = new StreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      onsessioninitialized: (id) => sessions.set(id, transport),
    });
    return serve(transport);
  };
  const app = createMcpExpressApp().all("/mcp", async (request, response) => {
    const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await open());
    await transport.handleRequest(request, response, request.body);
  });
  const listener = app.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${listener.address().port}/mcp`));
}
