// The name and colour of each state and condition that the API gives a key.

export const STATES = [
  { state: "ready", name: "Ready", tone: "good" },
  { state: "on_trial", name: "On trial", tone: "bad" },
  { state: "cooling", name: "Cooling", tone: "warn" },
  { state: "set_aside", name: "Set aside", tone: "bad" },
  { state: "paused", name: "Paused", tone: "idle" },
];

export const CONDITIONS = {
  ...Object.fromEntries(STATES.map(({ state, name, tone }) => [state, [name, tone]])),
  partly_ready: ["Partly ready", "warn"],
  suspect: ["Suspect", "warn"],
  busy: ["Busy", "warn"],
};
