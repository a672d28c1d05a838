import com.alibaba.otter.canal.instance.core.AbstractCanalInstance;
import com.alibaba.otter.canal.meta.MemoryMetaManager;
import com.alibaba.otter.canal.parse.ha.HeartBeatHAController;
import com.alibaba.otter.canal.parse.inbound.mysql.MysqlEventParser;
import com.alibaba.otter.canal.parse.index.MemoryLogPositionManager;
import com.alibaba.otter.canal.parse.support.AuthenticationInfo;
import com.alibaba.otter.canal.server.embedded.CanalServerWithEmbedded;
import com.alibaba.otter.canal.server.netty.CanalServerWithNetty;
import com.alibaba.otter.canal.sink.entry.EntryEventSink;
import com.alibaba.otter.canal.store.memory.MemoryEventStoreWithBuffer;
import java.net.InetSocketAddress;

/** A Canal server in memory, for the relay to fetch from. Arguments: MariaDB's port, and its own. */
public class CanalServer extends AbstractCanalInstance {
  private CanalServer(String name, int databasePort) {
    var store = new MemoryEventStoreWithBuffer();
    var sink = new EntryEventSink();
    sink.setEventStore(store);
    var parser = new MysqlEventParser();
    parser.setDestination(name);
    parser.setSlaveId(102);
    parser.setParallel(false);
    parser.setConnectionCharset("UTF-8");
    parser.setMasterInfo(new AuthenticationInfo(new InetSocketAddress("127.0.0.1", databasePort), "cdc", "cdc"));
    parser.setLogPositionManager(new MemoryLogPositionManager());
    parser.setHaController(new HeartBeatHAController());
    parser.setEventSink(sink);
    destination = name;
    metaManager = new MemoryMetaManager();
    alarmHandler = new com.alibaba.otter.canal.common.alarm.LogAlarmHandler();
    eventStore = store;
    eventSink = sink;
    eventParser = parser;
  }

  public static void main(String[] args) throws InterruptedException {
    var embedded = CanalServerWithEmbedded.instance();
    embedded.setCanalInstanceGenerator(name -> new CanalServer(name, Integer.parseInt(args[0])));
    var server = CanalServerWithNetty.instance();
    server.setIp("127.0.0.1");
    server.setPort(Integer.parseInt(args[1]));
    server.start();
    embedded.start("shop");
    Thread.currentThread().join();
  }
}
