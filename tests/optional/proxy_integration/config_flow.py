from homeassistant.config_entries import ConfigFlow


class ProxyConfigFlow(ConfigFlow, domain="proxy"):
    async def async_step_user(self, user_input):
        await self.async_set_unique_id(user_input["source"])
        self._abort_if_unique_id_configured()
        return self.async_create_entry(title=user_input["source"], data={})
