from precision_plugin._hosts.lightning.mailbox import Mailbox
