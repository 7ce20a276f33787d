// The entrance for the file that `to_html` writes.
import { mount } from "./app.js";
import { Store } from "./store.js";

const offlineStore = new Store();
offlineStore.read([JSON.parse(document.getElementById("page").textContent)]);
mount(document.getElementById("explorer"), offlineStore, { followsSystemTheme: true });
