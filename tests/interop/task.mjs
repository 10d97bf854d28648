// The TypeScript SDK's client runs a task of server-everything, with a swap once it is made and
// another while it asks: node task.mjs COMMAND...
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const [command, ...args] = process.argv.slice(2);
const client = new Client({ name: "task", version: "1" }, { capabilities: { elicitation: {} } });

async function swap() {
  const reload = await client.callTool({ name: "genswap_reload", arguments: {} });
  if (reload.structuredContent.started.length !== 1) throw new Error("nothing was swapped");
}

client.setRequestHandler(ElicitRequestSchema, async () => {
  await swap();
  return { action: "accept", content: { interpretation: "snake" } };
});
await client.connect(new StdioClientTransport({ command, args }));

const seen = { statuses: [] };
const call = { name: "simulate-research-query", arguments: { topic: "python", ambiguous: true } };
for await (const message of client.experimental.tasks.callToolStream(call, undefined, { task: {} })) {
  if (message.type === "error") throw message.error;
  if (message.type === "taskStatus") seen.statuses.push(message.task.status);
  if (message.type === "result") seen.result = message.result;
  if (message.type === "taskCreated") {
    await swap();
    const { tasks } = await client.experimental.tasks.listTasks();
    seen.listed = tasks.some((task) => task.taskId === message.task.taskId);
  }
}
console.log(JSON.stringify(seen));
await client.close();
