from precision_plugin._extras.report_page import Layer, Point
