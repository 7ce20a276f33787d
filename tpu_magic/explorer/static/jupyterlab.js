// What only JupyterLab and Notebook 7 offer. On any other host these functions do nothing.

const ENDINGS = ["restarting", "autorestarting", "terminating", "dead"];

// Tells `listener` when the kernel is "connected", "offline" or "gone". Returns how to stop.
export function watchKernel(model, listener) {
  const session = model.widget_manager?.context?.sessionContext;
  const slots = [
    [session?.statusChanged, (_, status) => ENDINGS.includes(status) && listener("gone")],
    [session?.kernelChanged, () => listener("gone")],
    [
      session?.connectionStatusChanged,
      (_, status) => listener(status === "connected" ? "connected" : "offline"),
    ],
  ];
  for (const [signal, slot] of slots) signal?.connect(slot);
  return () => slots.forEach(([signal, slot]) => signal?.disconnect(slot));
}

// After a reload the kernel can no longer update a cell's outputs, and the notebook would be saved
// with the summary of a scan half done. So the page puts the final one in its place.
export function replaceSummary(model, summary) {
  const marker = model.get("fallback_class");
  const cells = model.widget_manager?.context?.model?.cells;
  for (let place = 0; place < (cells?.length ?? 0); place++) {
    const { outputs } = cells.get(place);
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const { data } = outputs.get(index);
      const isOurs = String(data["text/html"]).includes(marker);
      if (isOurs && data["text/plain"] !== summary["text/plain"])
        outputs.set(index, { output_type: "display_data", data: summary, metadata: {} });
    }
  }
}
