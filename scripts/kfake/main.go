// Runs franz-go's kfake as three brokers on loopback. Argument: the port below the first broker's.
package main

import (
	"log"
	"os"
	"strconv"

	"github.com/twmb/franz-go/pkg/kfake"
)

func main() {
	port, err := strconv.Atoi(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	if _, err := kfake.NewCluster(kfake.Ports(port+1, port+2, port+3)); err != nil {
		log.Fatal(err)
	}
	select {}
}
